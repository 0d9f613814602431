"""What can go wrong in one process: the loss, the memory, the disk, the files and the user's patience."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_kills import assert_same_run
from test_rehearsal import small_device  # noqa: F401
from test_resume import snapshot, stopped_after

import finetune
from finetune import Failure, Run, terminal
from finetune.errors import Interrupted
from finetune.model import hardware
from finetune.model.forward import Forward
from finetune.results import final
from finetune.training import callbacks, checkpoints, guard, opening, rehearsal
from finetune.training.guard import Guard


@pytest.fixture
def before_step(monkeypatch):
    def install(action):
        monkeypatch.setattr(Guard, "on_step_begin", lambda self, _, state, *a, **k: action(state.global_step + 1, self))

    return install


def kept(folder="out"):
    return sorted(int(each.name.split("-")[1]) for each in Path(folder).glob("checkpoint-*"))


def harm(path):
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 1
    Path(path).write_bytes(content)


def test_the_clock_saves_after_15_minutes_without_a_save_and_changes_nothing(before_step, monkeypatch):
    job, now, seen = tiny.job("dropout", max_steps=9, eval_steps=4), [0], {}
    finetune.run(**job, output_dir="unbroken")
    monkeypatch.setattr(callbacks, "time", SimpleNamespace(**vars(callbacks.time) | {"monotonic": lambda: now[0]}))

    def five_minutes(step, _):
        now[0] += 300
        seen[step - 1] = kept()

    before_step(five_minutes)
    finetune.run(**job, output_dir="out")
    assert list(seen.values()) == [[], [], [], [3], [4], [4], [4], [4, 7], [8]]
    assert_same_run("out", "unbroken")


def overfitting():
    tiny.data()
    Path("valid.txt").write_text("".join(letter * 9 for letter in "ZQ#@%&") * 2 + "\n")
    return tiny.job(max_steps=12, eval_steps=1, learning_rate=2e-2, warmup=0, early_stopping=2, output_dir="out")


def test_early_stopping_counts_across_a_resume_and_a_stopped_run_is_not_trained_further(monkeypatch):
    job = overfitting()
    unbroken = finetune.run(**job | {"output_dir": "unbroken"})
    metrics = unbroken.metrics
    assert (metrics["steps"], metrics["stopped_early"]) == (metrics["best_step"] + 2, True)
    stopped_after(metrics["best_step"] + 1, job)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(final, "_verify", lambda *_: signal.raise_signal(signal.SIGTERM))
        finetune.run(**job)
    assert (Run.open(Path("out")).status, list(Path("out").glob("*final*"))) == ("interrupted", [])
    finetune.run(**job)
    assert_same_run("out", "unbroken")


@pytest.mark.parametrize("name", ["early_stopping", "save_minutes"])
def test_a_count_of_zero_is_refused(name):
    with pytest.raises(finetune.InputError, match="cannot be 0"):
        finetune.preview(**tiny.job(**{name: 0}))


def log(start, losses):
    return [{"step": 0, "eval_loss": start}, *({"step": n, "loss": each} for n, each in enumerate(losses, 1))]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([1e-6, 0.01, 0.5, 3, 11]), st.integers(0, 1000), st.integers(1, 14))
def test_noise_spikes_and_the_wandering_of_tiny_losses_are_not_divergence(start, seed, spike):
    chance = random.Random(seed)
    losses = [start * chance.lognormvariate(-0.5, 0.6) + chance.random() for _ in range(120)]
    assert not any(guard.onset(log(start, losses[:n])) for n in range(1, 120))
    calm = [start] * 40 + [100] * spike + [start] * 40
    assert not any(guard.onset(log(start, calm[:n])) for n in range(1, 90))
    assert guard.onset(log(start, [start] * 40 + [100] * 20)) == 41


def test_a_diverging_run_stops_names_where_it_began_and_keeps_the_checkpoint_from_before(before_step):
    def wreck(step, callback):
        if step == 12:
            callback.session.model.lm_head.weight.data *= -20

    before_step(wreck)
    job = tiny.job(max_steps=31, batch_size=2, eval_steps=100, learning_rate=1e-4, output_dir="out", step=12)
    with pytest.raises(Failure, match="at step 12 the loss began to diverge(.|\n)*good checkpoint is .*-11") as caught:
        finetune.run(**job, save_minutes=1e-9)
    assert ", ".join(each["source"] for each in tiny.jsonl("out/preview_step_12.jsonl")) in str(caught.value)
    assert (caught.value.exit_code, Run.open(Path("out")).status, kept()) == (1, "failed", [11, 29])
    assert finetune.run(**job, allow=["diverging-loss"]).status == "finished"


def test_a_stretch_of_hard_examples_is_not_divergence(monkeypatch):
    monkeypatch.setattr(guard, "onset", lambda _: 2)
    assert finetune.run(**tiny.job(max_steps=10, batch_size=2, eval_steps=10)).status == "finished"


def test_weights_that_the_last_update_broke_are_never_sealed(monkeypatch):
    def wreck(self, args, state, *_, **__):
        if state.global_step == 1:
            self.session.model.lm_head.weight.data.fill_(torch.inf)

    monkeypatch.setattr(Guard, "on_optimizer_step", wreck)
    with pytest.raises(Failure, match="at step 2 the update has broken the weights"):
        finetune.run(**tiny.job(output_dir="out", save_minutes=1e-9))
    assert kept() == [1]


@pytest.mark.parametrize("room", [200, 0])
def test_memory_running_out_in_mid_run_costs_only_the_steps_since_the_last_checkpoint(room, before_step, monkeypatch):
    """From step 4 on, another program leaves room for few tokens, or for none without checkpointing."""
    job, call, crowded, models = tiny.job(max_steps=5, output_dir="out"), Forward.__call__, [False], weakref.WeakSet()
    ample = finetune.run(**job | {"output_dir": "ample"})

    def limited(forward, batch):
        models.add(forward.model)
        assert len(models) == 1
        light = batch["input_ids"].numel() <= room or not forward.model.training
        if (
            crowded[0]
            and not light
            and not any(getattr(each, flag, 0) is True for each in forward.model.modules() for flag in FLAGS)
        ):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return call(forward, batch)

    monkeypatch.setattr(Forward, "__call__", limited)
    monkeypatch.setattr(final, "_verify", lambda *_: None)
    before_step(lambda step, _: crowded.__setitem__(0, step >= 4))
    run = finetune.run(**job)
    assert tiny.history(run) == pytest.approx(tiny.history(ample), rel=1e-5)
    assert run.record["choices"]["max_batch_tokens"] <= 200
    assert (run.status, run.record["choices"]["activation_checkpointing"]) == ("finished", not room)


FLAGS = ("gradient_checkpointing", "activation_checkpointing")


def test_memory_that_keeps_running_out_ends_the_run_with_its_checkpoint(before_step):
    def greedy(step, _):
        if step == 4:
            raise MemoryError

    before_step(greedy)
    with pytest.raises(Failure, match="can be no smaller") as caught:
        finetune.run(**tiny.job(output_dir="out", max_batch_tokens=150))
    assert (caught.value.exit_code, Run.open(Path("out")).status, kept()) == (1, "failed", [3])


def test_a_resumed_run_keeps_its_choices_though_there_is_more_room_now(small_device):  # noqa: F811
    job = tiny.job("dropout", output_dir="out")
    small_device(900_000)
    chosen = stopped_after(2, job).record["choices"]
    finetune.run(**job | {"output_dir": "unbroken"})
    small_device(10**9)
    before = Path("out/run.json").read_bytes()
    finetune.run(**job, dry_run=True, max_batch_tokens=99)
    assert Path("out/run.json").read_bytes() == before
    assert chosen["activation_checkpointing"]
    assert finetune.run(**job).record["choices"] == chosen
    assert_same_run("out", "unbroken")


def test_a_run_begun_in_fp16_on_a_gpu_finishes_on_a_cpu_with_its_optimizer(monkeypatch):
    job = tiny.job(precision="auto", output_dir="out")
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "describe", lambda _: "a GPU")
        patch.setattr(opening, "default_optimizer", lambda _: "adamw_bnb_8bit")
        run = stopped_after(2, job)
    run.update(choices=run.record["choices"] | {"precision": "fp16"})
    torch.save({"scale": 1024.0}, "out/checkpoint-2/scaler.pt")
    checkpoints.seal(run.folder, checkpoints.sealed(run.folder)[-1])
    choices = finetune.run(**job).record["choices"]
    assert (choices["optim"], choices["precision"] != "fp16") == ("adamw_bnb_8bit", True)


@pytest.mark.parametrize("size", [10, 100_000, 700_000], ids=["nothing fits", "in the weights", "in the optimizer"])
def test_a_full_disk_is_explained_and_loses_no_checkpoint(size, before_step):
    """A limit on the size of files makes each library fail in its own words."""
    job, unlimited = tiny.job(max_steps=6, output_dir="out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    before_step(lambda step, _: resource.setrlimit(resource.RLIMIT_FSIZE, (size, unlimited[1])) if step == 6 else None)
    with pytest.raises(Failure, match="the disk is full") as caught, terminal.console.capture():
        try:
            finetune.run(**job)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    assert (caught.value.exit_code, kept()) == (1, [3])
    assert Run.open(Path("out")).status == ("failed" if size > 10 else "interrupted")
    before_step(lambda *_: None)
    finetune.run(**job)
    finetune.run(**job | {"output_dir": "unbroken"})
    assert_same_run("out", "unbroken")


def test_the_record_of_a_failure_fits_on_a_disk_that_another_program_has_filled(before_step, monkeypatch):
    def used():
        return sum(each.stat().st_size for each in Path("out").rglob("*") if each.is_file())

    def fill(step, _):
        room = used()

        def fsync(_):
            if used() > room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)

    before_step(fill)
    with pytest.raises(Failure, match="the disk is full"):
        finetune.run(**tiny.job(output_dir="out"))
    assert "the disk is full" in json.loads(Path("out/run.json").read_text())["error"]


@pytest.mark.parametrize("victim", ["best", "last", "the best's optimizer", "both"])
def test_a_checkpoint_that_is_damaged_by_the_end_never_becomes_final(victim, monkeypatch, capsys):
    job, finish, losses = overfitting(), final.finish, {}

    def damaged_first(session, run, state):
        best, last = (each.path(run.folder) for each in checkpoints.sealed(run.folder))
        losses.update(zip(("best", "last"), (each.eval_loss for each in checkpoints.sealed(run.folder)), strict=True))
        for path in {"best": [best], "last": [last], "both": [best, last]}.get(victim, []):
            harm(path / "model.safetensors")
        (best / "optimizer.pt").unlink()
        (last / "trainer_state.json").unlink()
        return finish(session, run, state)

    monkeypatch.setattr(final, "finish", damaged_first)
    if victim == "both":
        with pytest.raises(Failure, match="no evaluated checkpoint"):
            finetune.run(**job)
        monkeypatch.setattr(final, "finish", finish)
    assert finetune.run(**job).metrics["eval_loss"] == losses["last" if victim == "best" else "best"]
    assert ("is damaged" in capsys.readouterr().err) == (victim in ("best", "both"))


def test_a_checkpoint_with_a_broken_seal_is_set_aside_and_not_deleted():
    job = tiny.job(output_dir="out")
    stopped_after(2, job)
    Path("out/checkpoint-2/complete.json").write_text("{")
    before = snapshot("out/checkpoint-2")
    finetune.run(**job)
    assert list(snapshot("out/damaged-checkpoint-2").values()) == list(before.values())


def test_a_signal_during_a_save_costs_no_further_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "save_companions", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        finetune.run(**tiny.job(max_steps=6, output_dir="out"))
    assert kept() == [3]


def test_sigterm_in_the_rehearsal_leaves_only_a_preview(monkeypatch):
    handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(rehearsal, "flush_and_hash", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted) as caught:
        finetune.run(**tiny.job(output_dir="out"))
    assert (caught.value.exit_code, Run.open(Path("out")).status) == (143, "previewed")
    assert (list(Path("out").glob(".*partial")), signal.getsignal(signal.SIGTERM)) == ([], handler)


def test_a_run_outlives_the_reader_of_its_output(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        monkeypatch.setattr(terminal, "console", type(terminal.console)(file=pipe))
        assert finetune.run(**tiny.job()).status == "finished"


def test_a_new_default_folder_mentions_the_unfinished_run_beside_it_and_a_moved_one_resumes(capsys):
    job = tiny.job()
    folder = finetune.preview(**job).folder
    stopped_after(2, job | {"output_dir": folder})
    finetune.preview(**job)
    assert "new run" not in capsys.readouterr().err
    finetune.preview(**job | {"learning_rate": 1e-3})
    assert f"beside {folder} (interrupted)\n  --learning-rate: was 0.003, now 0.001" in capsys.readouterr().err
    shutil.move(folder, "moved")
    finetune.run(**job, output_dir="moved")
    assert "Resuming from step 2" in capsys.readouterr().out
