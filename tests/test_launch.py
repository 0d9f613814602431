"""The command line launching itself, torchrun and accelerate launch, with CPU processes in place of GPUs."""

import os
import re
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import processes
import pytest
import tiny
import torch
from test_ranks import assert_like_one_process

import finetune
from finetune import Run, launch
from finetune.settings import Settings


@pytest.mark.parametrize(
    ("settings", "variable", "wanted"),
    [
        ({}, None, 4),
        ({"device": "cuda", "batch_size": 3}, None, 3),
        ({"device": "cuda:1"}, None, 1),
        ({"device": "cpu"}, None, 1),
        ({}, "WORLD_SIZE", 1),
        ({}, "ACCELERATE_DYNAMO_BACKEND", 1),
    ],
)
def test_the_bare_command_wants_a_process_for_each_gpu_unless_it_was_launched(settings, variable, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv(variable or "UNRELATED", "1")
    assert launch.processes_wanted(Settings(**settings)) == wanted


@pytest.mark.parametrize(
    ("endings", "code"),
    [
        ([([], [])], 0),
        ([([], [signal.SIGINT])], 0),
        ([([2, -signal.SIGTERM], [])], 2),
        ([([143, 1], [])], 1),
        ([([143, -signal.SIGKILL], [])], 1),
        ([([1, 75], [signal.SIGTERM])], 143),
        ([([1, 75], []), ([75], []), ([], [])], 0),
    ],
)
def test_the_launcher_gives_the_exit_code_of_the_cause_and_starts_again_only_for_memory(endings, code, monkeypatch):
    monkeypatch.setattr(launch, "_run_once", lambda argv, processes, restarts: endings[restarts])
    assert launch.launch([], 2) == code


@pytest.mark.parametrize("hangup", [signal.SIG_IGN, signal.SIG_DFL])
def test_the_launcher_leaves_nohup_in_force(hangup, monkeypatch):
    monkeypatch.setattr(signal, "getsignal", lambda _: hangup)
    monkeypatch.setattr(launch, "_run_once", lambda *_: ([], []))
    launch.launch([], 2)
    assert ("SIGHUP" in os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"]) == (hangup == signal.SIG_DFL)


def on_gpus(job):
    return {name: value for name, value in job.items() if name != "device"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the processes are to fall back on the CPU")
def test_the_bare_command_launches_itself_and_ctrl_c_saves_all_its_processes():
    job = tiny.job(max_steps=3000, output_dir="out")
    Path("finetune.py").write_text("raise SystemExit('a file of the user has been imported')")
    with processes.started(on_gpus(job), partial(processes.show_gpus, 2)) as child:
        processes.wait_until(lambda: "eval loss" in child.output or not child.process.is_alive())
        os.kill(child.process.pid, signal.SIGINT)
        assert child.wait() == 130, child.output
    assert (child.output.count("Stopped, and saved"), bool(re.search("Traceback|Warning", child.output))) == (
        1,
        False,
    ), child.output
    run = Run.open(Path("out"))
    assert (run.record["choices"]["processes"], run.status, run.record["error"]) == (2, "interrupted", None)


@processes.long
def test_the_launcher_carries_on_after_memory_runs_out_and_restart_holds_only_for_its_first_start():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os\n"
        "if (os.environ.get('RANK'), os.environ.get('TORCHELASTIC_RESTART_COUNT')) == ('1', '0'):\n"
        "    import processes\n"
        "    processes.in_step(4, processes.fail, MemoryError())\n"
    )
    job = tiny.job(max_steps=5, output_dir="out")
    path = os.pathsep.join(map(str, [Path("site").absolute(), Path(__file__).parent]))
    with processes.started(
        on_gpus(job) | {"restart": True}, partial(processes.show_gpus, 2), {"PYTHONPATH": path}
    ) as child:
        assert child.wait() == 0, child.output
    assert "Resuming from step 3" in child.output
    assert_like_one_process("out", job)


@processes.long
@pytest.mark.parametrize("launcher", ["torchrun", "torchrun on two nodes", "accelerate launch"])
def test_the_usual_launchers_give_the_result_of_one_process(launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"torch.distributed.run --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
    commands = {
        "torchrun": [f"{torchrun} --nproc-per-node 2"],
        "torchrun on two nodes": [f"{torchrun} --nnodes 2 --node-rank {node}" for node in range(2)],
        "accelerate launch": [
            "accelerate.commands.launch --multi_gpu --num_processes 2 --mixed_precision bf16 "
            f"--gradient_accumulation_steps 3 --main_process_ip 127.0.0.1 --main_process_port {port}"
        ],
    }
    job = tiny.job(output_dir="out")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    nodes = [
        subprocess.Popen([sys.executable, "-m", *each.split(), "-m", "finetune", *processes.flags(job)], env=env)
        for each in commands[launcher]
    ]
    try:
        assert [each.wait(processes.PATIENCE) for each in nodes] == [0] * len(nodes)
    finally:
        for each in nodes:
            each.terminate()
    assert assert_like_one_process("out", job).record["choices"]["processes"] == 2


def test_python_callers_are_never_launched_again(monkeypatch):
    monkeypatch.setattr(launch, "processes_wanted", lambda _: 2)
    assert finetune.run(**tiny.job(max_steps=1)).record["choices"]["processes"] == 1
