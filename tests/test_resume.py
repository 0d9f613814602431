"""Run folders: whose they are, and resuming in them."""

import os
import signal
from pathlib import Path

import pytest
import tiny
import torch
from filelock import FileLock
from test_adapters import method
from test_rehearsal import weights

import finetune.cli
from finetune import InputError, Run
from finetune.errors import Interrupted
from finetune.training.guard import Guard


def stopped_after(step, settings, number=signal.SIGTERM):
    """Send the signal while this step is under way."""

    def send(self, args, state, control, **_):
        if state.global_step == step - 1:
            os.kill(os.getpid(), number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted) as caught:
        patch.setattr(Guard, "on_step_begin", send)
        finetune.run(**settings)
    assert caught.value.exit_code == 128 + number
    return Run.open(Path(settings["output_dir"]))


def snapshot(folder):
    return {each: each.read_bytes() for each in Path(folder).rglob("*") if each.is_file()}


@pytest.mark.parametrize(
    ("model", "name", "settings"),
    [
        ("dropout", None, {"max_batch_tokens": 150}),
        ("dropout", None, {"optim": "adamw_bnb_8bit"}),
        ("mixtral", None, {}),
        ("llama", "lora", {"lora_dropout": 0.1, "precision": "bf16"}),
        ("llama", "whole head", {"precision": "bf16"}),
        ("llama", "adalora", {}),
        ("llama", "prompt", {}),
    ],
)
def test_a_run_resumed_in_its_second_epoch_equals_an_unbroken_one(model, name, settings):
    settings = tiny.job(model, max_steps=7, **settings, **(method(name) if name else {}))
    unbroken = finetune.run(**settings, output_dir="unbroken")
    assert stopped_after(4, settings | {"output_dir": "broken"}).status == "interrupted"
    resumed = finetune.run(**settings, output_dir="broken")
    for key in ("loss", "eval_loss"):
        assert tiny.history(resumed, key) == tiny.history(unbroken, key)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("harm", ["unsealed", "truncated"])
def test_a_checkpoint_that_is_not_whole_is_passed_over(harm, capsys):
    settings = tiny.job(max_steps=6, output_dir="out")
    stopped_after(4, settings, signal.SIGINT)
    if harm == "unsealed":
        Path("out/checkpoint-4/complete.json").unlink()
    Path("out/checkpoint-4/optimizer.pt").write_bytes(b"")
    resumed = finetune.run(**settings)
    output = capsys.readouterr()
    assert "Resuming from step 3" in output.out
    assert "checkpoint-4" in output.err
    assert tiny.history(resumed) == tiny.history(finetune.run(**settings | {"output_dir": "unbroken"}))


def test_a_finished_run_trains_nothing_and_its_config_finds_it_again(capsys):
    run = finetune.run(**tiny.job(set={"adam_epsilon": 1e-6}))
    before = snapshot(run.folder)
    assert finetune.cli.main(["run", "--config", str(run.folder / "config.yaml")]) == 0
    assert "finished already" in capsys.readouterr().out
    assert finetune.preview(**tiny.job(set={"adam_epsilon": 1e-6})).status == "finished"
    after = snapshot(run.folder)
    assert list(Path("runs").iterdir()) == [run.folder]
    assert {path for path in after if after[path] != before[path]} <= {run.folder / "preview.html"}


def test_the_default_folder_follows_what_decides_the_result_and_nothing_else():
    folder = finetune.preview(**tiny.job()).folder
    Path("copy.txt").write_text(Path("train.txt").read_text())
    same = [{"max_batch_tokens": 50}, {"train": "copy.txt", "valid": "valid.txt"}, {"strict": True}, {"seed": 42}]
    assert {finetune.preview(**tiny.job(**each)).folder for each in same} == {folder}
    other = [{"seed": 1}, {"method": "lora"}, {"model": tiny.folder("tied")}, {"set": {"adam_beta2": 0.9}}]
    folders = {folder, *(finetune.preview(**tiny.job(**each)).folder for each in other)}
    tiny.data(train=23)
    assert len({*folders, finetune.preview(**tiny.job()).folder}) == 6


def test_another_run_in_the_folder_is_refused_with_the_difference_until_it_is_moved_aside():
    finetune.run(**tiny.job(output_dir="out"))
    before = snapshot("out")
    tiny.data(train=20)
    for command in (finetune.run, finetune.preview):
        with pytest.raises(InputError, match="--learning-rate: was 0.003, now 0.001\n  training data: was"):
            command(**tiny.job(output_dir="out", learning_rate=1e-3))
    assert snapshot("out") == before
    assert finetune.run(**tiny.job(output_dir="out", restart=True)).record["data"]["train"]["examples"] == 20
    assert list(snapshot("out.old-1").values()) == list(before.values())


@pytest.mark.parametrize("restart", [False, True])
def test_a_folder_with_other_files_is_left_alone(restart):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious")
    with pytest.raises(InputError, match="not from a run"):
        finetune.run(**tiny.job(output_dir="mine", restart=restart))
    assert snapshot("mine") == {Path("mine/config.yaml"): b"precious"}


def test_a_folder_in_use_is_refused():
    run = finetune.preview(**tiny.job())
    with FileLock(run.folder / ".lock"), pytest.raises(InputError, match="another process"):
        finetune.run(**tiny.job())
