"""Several processes on a CPU, over gloo on loopback, against one."""

import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import fail, handicap, in_step, run_ranks, send
from test_kills import assert_same_run
from test_rehearsal import weights

import finetune
from finetune import Run
from finetune.training.batches import Dealt


def assert_like_one_process(folder, job):
    run, alone = Run.open(Path(folder)), finetune.run(**job | {"output_dir": "alone"})
    for key in ("loss", "grad_norm", "eval_loss"):
        assert tiny.history(run, key) == pytest.approx(tiny.history(alone, key), rel=1e-5)
    # Adam divides a gradient that is all rounding by its own size.
    torch.testing.assert_close(weights(run), weights(alone), rtol=0, atol=job["learning_rate"] / 20)
    return run


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 300), min_size=1, max_size=40), st.integers(1, 8), st.integers(2, 600), st.booleans())
def test_each_example_goes_to_one_process_and_their_loads_differ_by_one_example_at_most(lengths, ranks, budget, flat):
    data = SimpleNamespace(lengths=np.array(lengths))
    hands = Dealt(flat, budget, processes=ranks).deal(data, np.arange(len(lengths)))
    assert sorted(part for hand in hands for group in hand for part in group) == list(range(len(lengths)))
    loads = [sum(data.lengths[group].sum() for group in hand) for hand in hands]
    assert len(loads) == ranks
    assert max(loads) - min(loads) <= max(lengths)


@pytest.mark.parametrize(
    ("ranks", "model", "options"),
    [(2, "llama", {"max_batch_tokens": 150, "weight_decay": 0.1}), (3, "tied", {"method": "lora"})],
)
def test_several_processes_give_the_losses_and_gradients_of_one(ranks, model, options):
    tiny.data(train=17, valid=5 if ranks == 2 else 2)  # an epoch's last step has one example
    job = tiny.job(model, max_steps=5, output_dir="out", **options)
    first, *others = run_ranks(job, [None] * ranks, env={"ACCELERATE_MIXED_PRECISION": "fp16"})
    assert (f"{ranks} processes" in first, "Warning" in first, set(others)) == (True, False, {""})
    run = assert_like_one_process("out", job)
    assert len(list((run.folder / "tb").iterdir())) == 1
    assert len({each["micro_batch"] for each in tiny.jsonl("out/preview_first_batch.jsonl")}) >= ranks


def test_a_signal_to_one_process_saves_all_and_a_run_begun_on_two_finishes_on_one():
    job = tiny.job(max_steps=7, output_dir="out")
    run_ranks(job, [None, partial(in_step, 4, send, signal.SIGTERM)], codes=[143, 143])
    assert Run.open(Path("out")).status == "interrupted"
    assert Path("out/checkpoint-4/complete.json").exists()
    finetune.run(**job, max_batch_tokens=100)
    assert_like_one_process("out", job)


def test_two_processes_resume_bit_for_bit_after_one_is_killed():
    job = tiny.job("dropout", max_steps=7, eval_steps=2, output_dir="out")
    first, _ = run_ranks(job, [None, partial(in_step, 6, send, signal.SIGKILL)], codes=[1, -signal.SIGKILL])
    assert "another process of this run has stopped" in first
    assert "Traceback" not in first
    assert Run.open(Path("out")).status == "failed"
    run_ranks(job)
    run_ranks(job | {"output_dir": "unbroken"})
    assert_same_run("out", "unbroken")


def test_memory_running_out_in_one_process_lightens_the_next_start_of_all():
    job = tiny.job(max_steps=5, batch_size=12, output_dir="out")
    run_ranks(job, [None, partial(in_step, 3, fail, torch.OutOfMemoryError("CUDA out of memory"))], codes=[1, 75])
    failed = Run.open(Path("out"))
    assert (failed.status, "memory ran out after step 2" in failed.record["error"]) == ("failed", True)
    run_ranks(job)
    run = assert_like_one_process("out", job)
    assert run.record["choices"]["micro_batches_per_step"] > failed.record["choices"]["micro_batches_per_step"]


def test_what_one_process_cannot_do_none_does():
    job = tiny.job(output_dir="out", batch_size=24)
    run_ranks(job, [None, partial(handicap, 300)])
    record = assert_like_one_process("out", job).record
    assert record["choices"]["max_batch_tokens"] <= 300
    assert (record["choices"]["flat"], record["shortcuts"]["flat_rows"]["reason"]) == (False, "not on this device")


def test_a_mistake_in_any_process_is_told_once():
    job = tiny.job(output_dir="out")
    for change, words in (({"train": "absent.txt"}, "absent.txt"), ({"seed": 1}, "different jobs\n  --seed")):
        first, second = run_ranks([job, job | change], codes=[2, 2])
        assert (first.count("error:"), words in first, second) == (1, True, "")
    assert not Path("out").exists()
