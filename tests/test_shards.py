"""A model sharded by FSDP2 over processes on a CPU, against a whole one in one process."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from processes import fail, handicap, in_step, long, run_ranks, send
from test_kills import assert_same_run
from test_ranks import assert_like_one_process

import finetune
from finetune import InputError, Run
from finetune.model import attention, probes, shards
from finetune.results.evaluation import Evaluation
from finetune.training import opening, sharding
from finetune.training.guard import Guard

SHARD = {"shard": "true"}


def note_what_is_held():
    """The share of the weights, their gradient and AdamW's state that this process holds between micro-batches."""
    shares = []

    def note(_, args, state, control, model, optimizer, **__):
        weights = list(model.parameters())
        trained = [each for each in weights if each.requires_grad]
        state = [each["exp_avg"] for each in optimizer.state.values()]
        for tensors in filter(None, (weights, [each.grad for each in trained], state)):
            shares.append(sum(shards.local(each).numel() for each in tensors) / sum(map(torch.numel, tensors)))
        Path(f"held-{os.environ['RANK']}.json").write_text(json.dumps(shares))

    Guard.on_substep_end = note


@pytest.mark.parametrize(
    ("ranks", "model", "options"),
    [
        (2, "tied", {"weight_decay": 0.1}),
        (3, "llama", {"method": "lora"}),
        pytest.param(2, "llama", {"plain": True}, marks=long),
        pytest.param(2, "gpt2", {"method": "lora"}, marks=long),
        *(pytest.param(2, each, {}, marks=long) for each in ("mixtral", "gemma2", "gemma3", "lfm2", "bloom")),
    ],
)
def test_a_sharded_run_has_the_losses_answers_and_final_model_of_one_process(ranks, model, options):
    tiny.data(train=17, valid=5 if ranks == 2 else 2)  # an epoch's last step has one example
    Path("test.txt").write_text("Send 3 mugs\nSend 4 cups to Oslo\n")
    job = tiny.job(model, max_steps=5, output_dir="out", max_batch_tokens=100, test="test.txt", **options)
    first, *others = run_ranks(job | SHARD, [note_what_is_held] * ranks)
    assert (f"sharded over {ranks} processes" in first, "warning" in first.lower(), *{*others}) == (True, False, "")
    run, alone = assert_like_one_process("out", job), Run.open(Path("alone"))
    for rank in range(ranks):
        assert max(json.loads(Path(f"held-{rank}.json").read_text())) < 1.15 / ranks
    assert run.record["shortcuts"] == alone.record["shortcuts"]
    assert run.metrics["test_loss"] == pytest.approx(alone.metrics["test_loss"], rel=1e-5)
    assert Evaluation.load(run.folder, 5).samples == Evaluation.load(alone.folder, 5).samples
    assert {each.name for each in run.final.iterdir()} == {each.name for each in alone.final.iterdir()}
    if "method" not in options:
        assert (run.final / "config.json").read_text() == (alone.final / "config.json").read_text()
    if model == "tied":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(run.final)
        assert loaded.lm_head.weight is loaded.get_input_embeddings().weight


@pytest.mark.parametrize("method", ["full", pytest.param("lora", marks=long)])
def test_a_run_moves_from_a_whole_model_to_shards_and_back(method):
    job = tiny.job(max_steps=7, output_dir="out", method=method, weight_decay=0.1)
    run_ranks(job, [partial(in_step, 2, send, signal.SIGTERM)], codes=[143])
    run_ranks(job | SHARD, [None, partial(in_step, 4, send, signal.SIGTERM)], codes=[143, 143])
    assert not list(Path("out").glob(".*.partial"))
    finetune.run(**job)
    assert_like_one_process("out", job)


def test_a_sharded_run_resumes_bit_for_bit_after_one_process_is_killed():
    job = tiny.job("dropout", max_steps=5, eval_steps=2, output_dir="out", precision="bf16")
    run_ranks(job | SHARD, [None, partial(in_step, 4, send, signal.SIGKILL)], codes=[1, -signal.SIGKILL])
    run_ranks(job)  # it stays sharded
    run_ranks(job | SHARD | {"output_dir": "unbroken"})
    assert_same_run("out", "unbroken")


def small_device(capacity):
    """To the choice of where the model goes. The rehearsal measures the real one."""
    opening.own_capacity = lambda _: capacity


def break_flat_rows():
    """In the backward pass, when the head has its gradient already."""
    sdpa = attention._sdpa

    def broken(*arguments):
        output = sdpa(*arguments)
        output.register_hook(lambda _: 1 / 0)
        return output

    attention._sdpa = broken


def both(*mishaps):
    for each in mishaps:
        each()


def test_a_model_too_large_for_one_device_is_sharded_unasked_and_does_without_a_shortcut_that_fails():
    job = tiny.job(output_dir="out")
    whole = 16 * sum(each.numel() for each in tiny.model().parameters())
    first, second = run_ranks(job, [partial(small_device, whole // 3)] * 2, codes=[2, 2])
    assert ("in each of 2 processes" in first, second) == (True, "")
    run_ranks(job, [partial(both, partial(small_device, whole * 2 // 3), break_flat_rows)] * 2)
    record = assert_like_one_process("out", job).record
    assert (record["choices"]["sharded"], record["shortcuts"]["chunked_head"]["on"]) == (True, True)
    assert "ZeroDivisionError" in record["shortcuts"]["flat_rows"]["reason"]


def test_memory_running_out_in_the_rehearsal_of_one_process_lightens_the_next_start_of_all():
    job = tiny.job(output_dir="out", batch_size=24, plain=True)
    run_ranks(job | SHARD, [None, partial(handicap, 400)], codes=[1, 75])
    assert json.loads(Path("out/.lighter.json").read_text())["budget"] < 400
    run_ranks(job | SHARD, [None, partial(handicap, 400)])
    assert_like_one_process("out", job)


def note_what_probes_keep():
    read, sizes = probes.read, set()

    def noting(*arguments, **options):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.update(each.shape) or each, lambda each: each):
            reading = read(*arguments, **options)
        Path(f"kept-{os.environ['RANK']}.json").write_text(json.dumps(list(sizes)))
        return reading

    probes.read = noting


def test_the_probes_keep_nothing_of_a_gathered_block():
    job, config = tiny.job(precision="bf16", dry_run=True, output_dir="out"), tiny.model().config
    run_ranks(job | SHARD, [note_what_probes_keep] * 2)
    sizes = json.loads(Path("kept-0.json").read_text())
    assert (config.hidden_size in sizes, config.intermediate_size in sizes) == (True, False)
    assert Run.open(Path("out")).record["shortcuts"]["mixed_precision"]["on"]


def run_out_in_a_probe():
    attention._sdpa = lambda *_: fail(torch.OutOfMemoryError("CUDA out of memory"))


def test_memory_running_out_in_a_probe_of_one_process_ends_all():
    _, second = run_ranks(tiny.job() | SHARD, [None, run_out_in_a_probe], codes=[1, 1])
    assert "memory ran out while the model was loaded and probed" in second


def overflow_in_16_bits():
    probes.Reading.finite = False


def test_what_the_probes_refuse_in_one_process_they_refuse_in_shards():
    dead = tiny.job("mamba", method="lora", lora_targets="dt_proj")
    assert "no gradient in" in run_ranks(dead | SHARD, codes=[2, 2])[0]
    narrow = tiny.job(method="lora", precision="bf16")
    assert "use --precision fp32" in run_ranks(narrow | SHARD, [overflow_in_16_bits] * 2, codes=[2, 2])[0]


def save_slowly():
    save = torch.save
    sharding.SLOWEST_DISK = 1000
    torch.save = lambda state, path, *rest, **options: (
        time.sleep(8 * str(path).endswith(sharding.OPTIMIZER)),
        save(state, path, *rest, **options),
    )


@long
def test_a_save_may_outlast_the_timeout_of_training():
    job = tiny.job(max_steps=2, output_dir="out", set="ddp_timeout=5")
    run_ranks(job | SHARD, [save_slowly] * 2)
    assert Run.open(Path("out")).status == "finished"


def test_what_cannot_be_sharded_is_refused_with_the_cause():
    with pytest.raises(InputError, match="needs several processes"):
        finetune.run(**tiny.job(shard=True))
    for change, words in (({"method": "qlora"}, "qlora cannot be sharded"), ({"optim": "adamw_bnb_8bit"}, "--optim")):
        first, second = run_ranks(tiny.job(**change) | SHARD, codes=[2, 2])
        assert (first.count("error:"), words in first, second) == (1, True, "")
