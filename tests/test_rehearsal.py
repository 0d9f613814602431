"""The memory floor, and the rehearsal before step 1."""

import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import finetune
from finetune import InputError
from finetune.model import hardware
from finetune.model.forward import Forward
from finetune.training import rehearsal, stage
from finetune.training.batches import survey
from finetune.training.job import BATCH_TOKENS


def weights(run):
    return load_file(next(run.final.glob("*.safetensors")))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optim": "adamw_bnb_8bit", "weight_decay": 0.1},
        {"optim": "adafactor"},
        {"method": "lora", "lora_dropout": 0.1},
    ],
)
def test_the_rehearsal_leaves_no_trace(settings, monkeypatch):
    rehearsed = finetune.run(**tiny.job("dropout", max_batch_tokens=200, output_dir="with", **settings))

    def skipped(session, _):
        session.accumulation = survey(session.job.data.train, session.job.plan, session.layout).accumulation
        return rehearsal.Estimate(0, 0, 0)

    monkeypatch.setattr(rehearsal, "rehearse", skipped)
    bare = finetune.run(**tiny.job("dropout", max_batch_tokens=200, output_dir="without", **settings))
    assert bare.record["estimate"]["seconds"] == 0
    assert tiny.history(rehearsed) == tiny.history(bare)
    torch.testing.assert_close(weights(rehearsed), weights(bare), rtol=0, atol=0)
    assert {each.name for each in rehearsed.folder.iterdir()} == {each.name for each in bare.folder.iterdir()}


def test_a_dry_run_estimates_and_trains_nothing():
    dry = finetune.run(**tiny.job(dry_run=True, eval_steps=1))
    estimate = finetune.Run.open(dry.folder).record["estimate"]
    assert dry.status == "previewed"
    assert min(estimate["seconds"], estimate["peak_memory_bytes"]) > 0
    assert not list(dry.folder.glob("checkpoint-*"))
    run = finetune.run(**tiny.job(eval_steps=1))
    one = sum(each.stat().st_size for each in (run.folder / "checkpoint-4").iterdir())
    assert (run.folder, estimate["disk_bytes"]) == (dry.folder, pytest.approx(3 * one, rel=0.05))


@pytest.fixture
def small_device(monkeypatch):
    """Gives the device room for so many bytes of activations, which are all that it counts."""
    held, call = weakref.WeakSet(), Forward.__call__

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor
            held.add(self)

    def counting(forward, batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: Saved(each.detach()), lambda saved: saved.tensor):
            return call(forward, batch)

    monkeypatch.setattr(Forward, "__call__", counting)
    monkeypatch.setattr(hardware, "memory_in_use", lambda _: sum(each.tensor.nbytes for each in held))
    monkeypatch.setitem(BATCH_TOKENS, "cpu", 2048)
    monkeypatch.setattr(stage, "SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("finetune.model.memory.Weights.require_room", lambda *_: None)
    return lambda room: monkeypatch.setattr(hardware, "memory_capacity", lambda _: room)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(("room", "checkpointing"), [(4_000_000, False), (900_000, True)])
def test_a_small_device_gets_a_smaller_budget_and_only_then_checkpointing(small_device, method, room, checkpointing):
    small_device(10**9)
    ample = finetune.run(**tiny.job(method=method, batch_size=24, output_dir="ample"))
    small_device(room)
    tight = finetune.run(**tiny.job(method=method, batch_size=24, output_dir="tight"))
    assert [each.record["choices"]["activation_checkpointing"] for each in (ample, tight)] == [False, checkpointing]
    assert checkpointing or tight.record["choices"]["micro_batches_per_step"] > 1
    assert ample.record["choices"]["micro_batches_per_step"] == 1
    assert tiny.history(tight) == pytest.approx(tiny.history(ample), rel=1e-5)
    batches = {each["micro_batch"] for each in tiny.jsonl(tight.folder / "preview_first_batch.jsonl")}
    assert checkpointing or len(batches) > 1


def test_when_nothing_fits_the_run_says_what_would(small_device):
    small_device(10_000)
    with pytest.raises(InputError, match="does not fit(.|\n)*--max-length below"):
        finetune.run(**tiny.job())


@pytest.mark.parametrize(
    ("name", "limit", "stat", "free"),
    [
        ("memory.max", "9000", "anon 2000\nfile 6000\nshmem 500\n", 6500),
        ("memory/memory.limit_in_bytes", "9000", "total_cache 6000\ntotal_rss 2000\n", 7000),
        ("memory.max", "max", "anon 2000\n", 10**6),
    ],
)
def test_a_container_has_its_limit_less_what_all_its_processes_hold(name, limit, stat, free, monkeypatch):
    Path("memory").mkdir()
    Path(name).write_text(limit + "\n")
    Path(name).with_name("memory.stat").write_text(stat)
    monkeypatch.setattr(hardware, "CGROUP", Path())
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**6))
    assert hardware.free_host_memory() == free


def test_the_longest_example_is_rehearsed_wherever_it_comes(monkeypatch):
    tiny.data()
    with Path("train.txt").open("a") as file:
        file.write("Order: two mugs. " * 20 + "\n")
    seen, call = [], Forward.__call__
    monkeypatch.setattr(
        Forward, "__call__", lambda self, batch: seen.append(batch["position_ids"].max()) or call(self, batch)
    )
    run = finetune.run(**tiny.job(epochs=1, dry_run=True, max_batch_tokens=300, preview_samples="all"))
    assert max(seen) + 1 == max(each["input_len"] for each in tiny.jsonl(run.folder / "preview_samples.jsonl"))


def test_a_full_disk_is_found_before_step_1(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="of disk for 2 checkpoints, and 2 MB is free"):
        finetune.run(**tiny.job())


@pytest.fixture
def weightless_70b():
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=80, **shape).save_pretrained("70b")
    tiny.tokenizer().save_pretrained("70b")
    return tiny.job(model="70b", precision="bf16")


def test_a_preview_needs_no_weights_and_gives_the_memory_floor(weightless_70b, capsys):
    for method, floor in (("full", "1,128.9 GB on a CPU"), ("lora", "141.1 GB"), ("qlora", "39.5 GB")):
        finetune.preview(**weightless_70b, method=method)
        assert floor in capsys.readouterr().out


@pytest.mark.parametrize(
    ("free", "fix"), [(180e9, "--method lora needs 141.1 GB"), (80e9, "--method qlora"), (20e9, "a smaller model")]
)
def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_looked_for(weightless_70b, free, fix, monkeypatch):
    monkeypatch.setattr(hardware, "memory_capacity", lambda _: free)
    with pytest.raises(InputError, match="needs at least 1,128.9 GB") as caught:
        finetune.run(**weightless_70b)
    assert fix in caught.value.fix


def test_compiled_blocks_change_no_loss_and_are_kept_for_a_resume(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):  # the tracing and autograd of the real one, without its half minute of C++
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
    eager = finetune.run(**tiny.job(method="lora", output_dir="eager"))
    assert (graphs, eager.record["shortcuts"]["compiled_blocks"]["reason"]) == ([], "the run is too short to repay it")
    compiled = finetune.run(**tiny.job(method="lora", output_dir="compiled", compile=True))
    assert graphs
    assert compiled.record["shortcuts"]["compiled_blocks"]["on"]
    assert tiny.history(compiled) == pytest.approx(tiny.history(eager), rel=1e-5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("finetune.results.final.finish", lambda *_: 1 / 0)
        finetune.run(**tiny.job(method="lora", output_dir="resumed", compile=True))
    assert finetune.run(**tiny.job(method="lora", output_dir="resumed")).record["shortcuts"]["compiled_blocks"]["on"]


def test_a_long_run_carries_on_where_there_is_no_compiler(monkeypatch, capsys):
    def missing(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setitem(rehearsal.WORTH_COMPILING, "cpu", 0)
    monkeypatch.setattr(torch, "compile", missing)
    assert finetune.run(**tiny.job()).status == "finished"
    assert "no compiled blocks: it failed on this model (RuntimeError: No working C++" in capsys.readouterr().out


@pytest.mark.parametrize("wanted", [1, 4_000, 40_000, 10**9])
def test_the_state_that_times_a_save_is_never_just_the_step_counters(wanted, monkeypatch):
    monkeypatch.setattr(rehearsal, "STATE_SAMPLE_BYTES", wanted)
    state = [torch.zeros(size) for size in (1, 500, 500) * 30]
    sampled = sum(each.nbytes for each in rehearsal._sample(state))
    assert min(wanted, 120_120) <= sampled <= wanted + 2_000
