"""The command line in real processes, forked from one that has imported the libraries, and mishaps to befall them."""

import functools
import json
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
import torch

import finetune.cli
from finetune import launch
from finetune.model.forward import Forward
from finetune.model.probes import Declined
from finetune.settings import flag
from finetune.training.guard import Guard

LONG = bool(os.environ.get("FINETUNE_LONG_TESTS"))
long = pytest.mark.skipif(not LONG, reason="make test-long runs it")
PATIENCE = 240

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(
    [
        *("pytest", "peft", "bitsandbytes", "finetune.pipeline", "finetune.training.train", "finetune.results.final"),
        *("finetune.cli", "finetune.launch", "finetune.training.opening", "transformers.models.gpt2.modeling_gpt2"),
    ]
)
_numbers = count()


@functools.cache
def _start_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")  # the command line sets it, but here torch is imported first
        patch.chdir(Path(__file__).parent)  # it imports from its folder
        multiprocessing.forkserver.ensure_running()


def flags(settings):
    return ["run", *(flag(name) if value is True else f"{flag(name)}={value}" for name, value in settings.items())]


def _main(argv, env, log, mishap):
    del os.environ["TORCH_CPP_LOG_LEVEL"]
    os.environ.update(env)
    with Path(log).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if mishap:
        mishap()
    sys.exit(finetune.cli.main(argv))


@dataclass
class Child:
    process: multiprocessing.Process
    log: Path

    def wait(self):
        self.process.join(PATIENCE)
        assert self.process.exitcode is not None, f"it hangs:\n{self.output}"
        return self.process.exitcode

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""


@contextmanager
def started(settings, mishap=None, env=None):
    log = Path(f"process-{next(_numbers)}.log")
    _start_server()
    process = _server.Process(target=_main, args=(flags(settings), env or {}, log, mishap))
    process.start()
    try:
        yield Child(process, log)
    finally:
        process.kill()
        process.join()


def run(settings, mishap=None, code=0):
    with started(settings, mishap) as child:
        assert child.wait() == code, child.output
    return child.output


def run_ranks(settings, mishaps=(None, None), codes=None, env=None):
    """One process for each of the mishaps, over loopback. Returns what each printed."""
    each_one = settings if isinstance(settings, list) else [settings] * len(mishaps)
    with launch.meeting_place(len(mishaps)) as envs, ExitStack() as stack:
        children = [
            stack.enter_context(started(each_one[rank], mishap, envs[rank] | (env or {})))
            for rank, mishap in enumerate(mishaps)
        ]
        ended = [each.wait() for each in children]
    outputs = [each.output for each in children]
    assert ended == (codes or [0] * len(mishaps)), "\n-----\n".join(outputs)
    return outputs


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


# Mishaps. Each is called in the new process, before the command.


def in_step(step, action, *arguments):
    Guard.on_step_begin = lambda _, args, state, *__, **___: (
        action(*arguments) if state.global_step == step - 1 else None
    )


def send(*numbers):
    for number in numbers:
        signal.raise_signal(number)


def fail(error):
    raise error


def hold():
    """Stand still, until the test lets go."""
    Path("held").touch()
    wait_until(Path("go").exists)


def show_gpus(number):
    torch.cuda.device_count = lambda: number


def handicap(tokens):
    """A device with no flat rows, and room for only so many tokens."""
    call = Forward.__call__

    def limited(forward, batch):
        if forward.kernel:
            raise Declined("not on this device")
        if batch["input_ids"].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(forward, batch)

    Forward.__call__ = limited


def count_moments(folder, fatal=None, delay=0.0):
    """Each forward and each touch of the run folder is a moment. They are listed, and one may bring SIGKILL."""
    moments, call, step = count(), Forward.__call__, [0]
    listing = Path(f"{folder}.moments").open("w", buffering=1)  # noqa: SIM115 - for the life of the process

    def moment(what):
        listing.write(json.dumps([step[0], what]) + "\n")
        if next(moments) == fatal:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()  # the exit waits for it

    def audit(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "os.link", "shutil.rmtree") and f"{folder}/" in str(arguments[0]):
            moment(str(arguments[0]))

    sys.addaudithook(audit)
    Forward.__call__ = lambda *arguments: moment("forward") or call(*arguments)
    Guard.on_step_begin = lambda _, args, state, *__, **___: step.__setitem__(0, state.global_step + 1)
