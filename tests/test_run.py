"""Whole runs on tiny models."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, Trainer, TrainerState

import finetune
from finetune.data.collate import read_back
from finetune.data.encoded import Encoded
from finetune.model.dither import dither
from finetune.model.forward import Forward
from finetune.model.hardware import DTYPES
from finetune.settings import Settings
from finetune.training.arguments import Arguments
from finetune.training.guard import Guard
from finetune.training.job import make_job

ARCHITECTURES = ["llama", "gpt2", "gemma2", "cohere", "mixtral", "gemma3", "lfm2"]


def plain_eval_loss(folder, auto=AutoModelForCausalLM, **options):
    """With nothing of finetune's: Transformers, and valid.txt as the README describes it."""
    model, tokenizer = (
        auto.from_pretrained(folder, attn_implementation="eager", **options),
        AutoTokenizer.from_pretrained(folder),
    )
    lines = Path("valid.txt").read_text().splitlines()
    rows = [np.array(tokenizer.encode(line.replace("\\n", "\n")) + [tokenizer.eos_token_id]) for line in lines]
    with torch.no_grad():
        return tiny.one_by_one(model, [Encoded("", 0, ids, np.arange(len(ids)) > 0) for ids in rows]).item()


@pytest.fixture
def received(monkeypatch):
    """The batches that reach the model's forward from the Trainer, in training."""
    batches, training_step = [], Trainer.training_step

    def spying(trainer, model, *args):
        with model.register_forward_pre_hook(
            lambda _, __, batch: batches.append((trainer.state.global_step + 1, batch)), with_kwargs=True
        ):
            return training_step(trainer, model, *args)

    monkeypatch.setattr(Trainer, "training_step", spying)
    return batches


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_run_trains_what_it_previews_and_saves_what_it_reports(name, received):
    run = finetune.run(**tiny.job(name, max_batch_tokens=100, step=4))
    for step, file in ((1, "preview_first_batch.jsonl"), (4, "preview_step_4.jsonl")):
        previewed = sorted((each["input_ids"], each["labels"]) for each in tiny.jsonl(run.folder / file))
        sequences = [each for at, batch in received if at == step for each in read_back(batch)]
        assert len(previewed) == 8
        assert previewed == sorted((ids.tolist(), labels.tolist()) for ids, labels in sequences)
    auto = AutoModelForImageTextToText if name == "gemma3" else AutoModelForCausalLM
    assert run.metrics["base_eval_loss"] == pytest.approx(plain_eval_loss(tiny.folder(name), auto), rel=1e-5)
    assert run.metrics["eval_loss"] == pytest.approx(plain_eval_loss(run.final, auto), rel=1e-5)
    assert run.metrics["eval_loss"] < run.metrics["base_eval_loss"]
    assert run.record["shortcuts"]["flat_rows"]["on"] == (name != "lfm2")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_batching_changes_no_loss(name):
    plain = finetune.run(**tiny.job(name, plain=True))
    cut = finetune.run(**tiny.job(name, max_batch_tokens=70))
    assert plain.record["choices"]["micro_batches_per_step"] == 1 < cut.record["choices"]["micro_batches_per_step"]
    for key in ("loss", "grad_norm", "eval_loss"):
        assert tiny.history(cut, key) == pytest.approx(tiny.history(plain, key), rel=1e-4)


def test_rows_with_2_and_200_targets_weigh_by_their_tokens():
    tiny.data()
    Path("train.txt").write_text("x y\n" + "Order: two mugs. " * 20 + "\n")
    run = finetune.run(**tiny.job(max_steps=1, max_batch_tokens=8))
    rows = tiny.jsonl(run.folder / "preview_first_batch.jsonl")
    parts = [Encoded("", 0, np.array(each["input_ids"]), np.array(each["labels"]) != -100) for each in rows]
    model = tiny.model()
    loss = tiny.one_by_one(model, parts)
    norm = torch.cat([each.flatten() for each in tiny.gradients(model, loss).values()]).norm()
    assert run.record["choices"]["micro_batches_per_step"] == 2
    assert (tiny.history(run), tiny.history(run, "grad_norm")) == (
        pytest.approx([loss.item()]),
        pytest.approx([norm.item()], rel=1e-5),
    )


def test_the_run_folder_holds_what_is_promised():
    run = finetune.run(**tiny.job(epochs=2))
    promised = {"preview_samples.jsonl", "preview_first_batch.jsonl", "preview.html", "config.yaml", "run.json", "tb"}
    promised |= {"checkpoint-6", "final", "trainer_state.json", "train_results.json", "eval_results.json"}
    assert promised <= {each.name for each in run.folder.iterdir()}
    record = json.loads((run.folder / "run.json").read_text())
    assert (record["format_version"], record["status"], record["findings"]) == (1, "finished", [])
    assert {"base_eval_loss", "eval_loss", "best_step", "tokens_per_second", "peak_memory_bytes"} <= {
        *record["metrics"]
    }
    assert record["metrics"]["tokens"] == 2 * record["data"]["train"]["tokens"]
    assert len(tiny.history(run)) == 6
    config = json.loads((run.final / "config.json").read_text())
    assert config["use_cache"]
    assert "finetune" not in json.dumps(config)
    assert not list(run.final.glob("*.pt")) + list(run.final.glob("*.bin"))

    events = EventAccumulator(str(run.folder / "tb")).Reload()
    for tag in ("loss", "learning_rate", "grad_norm", "tokens_per_second", "peak_memory_gb"):
        assert [each.step for each in events.Scalars(f"train/{tag}")] == [1, 2, 3, 4, 5, 6]
    assert [each.step for each in events.Scalars("eval/loss")] == [0, 3, 6]
    assert events.Scalars("eval/perplexity")[-1].value == pytest.approx(math.exp(run.metrics["eval_loss"]), rel=1e-5)


def test_the_rate_warms_up_and_follows_a_cosine():
    run = finetune.run(**tiny.job(max_steps=10, warmup=2))
    expected = [0, 0.5, *(0.5 * (1 + math.cos(math.pi * step / 8)) for step in range(8))]
    assert tiny.history(run, "learning_rate") == pytest.approx([3e-3 * each for each in expected])


@pytest.mark.parametrize("settings", [{"max_steps": 1}, {"max_steps": 2, "warmup": 500}])
def test_a_run_shorter_than_its_warm_up_still_learns(settings):
    run = finetune.run(**tiny.job(**settings))
    assert max(tiny.history(run, "learning_rate")) == 3e-3
    assert run.metrics["eval_loss"] < run.metrics["base_eval_loss"]


def test_final_is_the_best_checkpoint_and_a_run_that_did_harm_says_so(capsys):
    tiny.data()
    Path("valid.txt").write_text("".join(letter * 9 for letter in "ZQ#@%&") * 2 + "\n")
    run = finetune.run(**tiny.job(max_steps=8, eval_steps=2, learning_rate=2e-2, warmup=0))
    losses = tiny.history(run, "eval_loss")
    assert losses[0] < min(losses[1:]) == run.metrics["eval_loss"] < losses[-1]
    assert plain_eval_loss(run.final) == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    kept = {each.name for each in run.folder.glob("checkpoint-*")}
    assert kept == {f"checkpoint-{run.metrics['best_step']}", "checkpoint-8"}
    assert "no checkpoint beats the base model" in capsys.readouterr().err


def test_8_bit_adamw_trains_with_8_bit_state():
    run = finetune.run(**tiny.job(optim="adamw_bnb_8bit", max_steps=6))
    exact = finetune.run(**tiny.job(max_steps=6))
    assert tiny.history(run) == pytest.approx(tiny.history(exact), rel=1e-2)
    assert run.metrics["eval_loss"] < 0.9 * run.metrics["base_eval_loss"]
    states = torch.load(run.folder / "checkpoint-6/optimizer.pt")["state"].values()
    assert "torch.uint8" in str(list(states))


def test_a_bf16_checkpoint_loses_no_small_update():
    base = tiny.folder(dtype=torch.bfloat16)
    runs = [finetune.run(**tiny.job(model=base, precision=each, learning_rate=1e-6)).final for each in ("bf16", "fp32")]
    before, after, exact = (load_file(Path(each, "model.safetensors"))["model.norm.weight"] for each in (base, *runs))
    assert after.dtype == torch.float32
    assert (after != before)[exact != before].all()  # a weight's steps may cancel
    assert (after - exact).norm() < 0.02 * (exact - before).norm()
    assert torch.equal(after.bfloat16(), before)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_dithering_changes_no_16_bit_weight_and_lets_a_small_update_show(precision):
    model, dtype = tiny.model().bfloat16().float(), DTYPES[precision]
    before = [each.detach().to(dtype) for each in model.parameters()]
    dither(model, precision)
    assert all(torch.equal(a.to(dtype), b) for a, b in zip(model.parameters(), before, strict=True))
    weights = torch.cat([each.detach().flatten() for each in model.parameters() if each.ndim == 2])
    update = 0.01 * torch.finfo(dtype).eps * weights.abs()
    seen = (weights + update).to(dtype).double() - weights.to(dtype).double()
    assert (seen.sum() / update.sum()).item() == pytest.approx(1, abs=0.1)


def test_a_short_run_in_bf16_gains_what_fp32_does_and_reports_what_it_saved():
    settings = tiny.job(model=tiny.folder(dtype=torch.bfloat16), learning_rate=4e-5)
    mixed, exact = finetune.run(**settings | {"precision": "bf16"}), finetune.run(**settings)
    gain = exact.metrics["base_eval_loss"] - exact.metrics["eval_loss"]
    assert mixed.metrics["base_eval_loss"] - mixed.metrics["eval_loss"] == pytest.approx(gain, rel=0.1)
    assert mixed.metrics["eval_loss"] == pytest.approx(plain_eval_loss(mixed.final), abs=0.1 * gain)


def test_the_towers_of_a_multimodal_model_are_kept_unchanged():
    run = finetune.run(**tiny.job("gemma3", weight_decay=0.1))
    before, after = (load_file(Path(each, "model.safetensors")) for each in (tiny.folder("gemma3"), run.final))
    assert before.keys() == after.keys()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if "language_model" in name
    }


@pytest.mark.parametrize(("added", "rows"), [(2, tiny.VOCABULARY), (20, tiny.VOCABULARY + 12)])
def test_the_vocabulary_grows_when_needed_and_never_shrinks(added, rows):
    tokenizer = AutoTokenizer.from_pretrained(tiny.folder())
    tokenizer.add_tokens([*(f"<new{n}>" for n in range(added - 1)), "count="])
    tokenizer.save_pretrained("tokenizer")
    run = finetune.run(**tiny.job(tokenizer="tokenizer"))
    assert len(AutoModelForCausalLM.from_pretrained(run.final).lm_head.weight) == rows
    assert plain_eval_loss(run.final) == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_a_tokenizer_that_pads_on_the_left_with_eos_changes_nothing():
    AutoTokenizer.from_pretrained(tiny.folder(), padding_side="left", pad_token="<|eos|>").save_pretrained("left")
    left = finetune.run(**tiny.job("gpt2", tokenizer="left", plain=True))
    assert {each["labels"][-1] for each in tiny.jsonl(left.folder / "preview_first_batch.jsonl")} == {0}
    assert tiny.history(left) == tiny.history(finetune.run(**tiny.job("gpt2", plain=True)))


def test_a_generation_config_that_cannot_be_saved_is_mended():
    shutil.copytree(tiny.folder(), "model")
    Path("model/generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9, "eos_token_id": 7}')
    run = finetune.run(**tiny.job(model="model"))
    assert AutoModelForCausalLM.from_pretrained(run.final).generation_config.eos_token_id == [0, 7]


def test_an_earlier_run_can_be_the_model():
    first = finetune.run(**tiny.job())
    for model in (first.folder, first.folder / "checkpoint-4"):
        second = finetune.run(**tiny.job(model=model, max_steps=1, restart=True))
        assert second.metrics["base_eval_loss"] == pytest.approx(first.metrics["eval_loss"])


def test_several_gpus_never_mean_data_parallel(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert Arguments("out").n_gpu == 1


@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_a_run_that_turns_nan_stops_and_keeps_its_last_good_checkpoint(broken, monkeypatch):
    call = Forward.__call__

    def poisoned(forward, batch):
        total, losses = call(forward, batch)
        if Path("out/checkpoint-3/complete.json").exists():
            if broken == "loss":
                return total * math.nan, losses
            total.register_hook(lambda gradient: gradient * math.nan)
        return total, losses

    monkeypatch.setattr(Forward, "__call__", poisoned)
    with pytest.raises(finetune.Failure, match=f"at step 4 the {broken}.*nan") as caught:
        finetune.run(**tiny.job(output_dir="out", step=4))
    assert caught.value.exit_code == 1
    assert ", ".join(each["source"] for each in tiny.jsonl("out/preview_step_4.jsonl")) in str(caught.value)
    assert finetune.Run.open(Path("out")).status == "failed"
    assert [each.name for each in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]


def test_skipped_fp16_steps_are_counted_and_many_in_a_row_stop_the_run():
    job = make_job(Settings(**tiny.job(max_steps=50)))
    guard = Guard(SimpleNamespace(job=job, folder=Path(), forward=Forward(None, "fp16")))
    state = TrainerState()

    def step(norm):
        state.global_step += 1
        state.log_history.append({"loss": 1.0, "grad_norm": norm})
        guard.on_log(None, state, None, logs=dict(state.log_history[-1]))

    for norm in [math.inf] * 19 + [1.0] + [math.nan] * 19:
        step(norm)
    assert sum("skipped" in each for each in state.log_history) == 38
    with pytest.raises(finetune.Failure, match="overflowed fp16 20 times in a row"):
        step(math.inf)


def test_a_shared_prompt_is_computed_once_and_changes_no_loss(received, capsys):
    rows = [{"prompt": "Order: two mugs. " * 8 + f"Send {n} mugs.", "completion": f" count={n}"} for n in range(20)]
    Path("pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    run = finetune.run(**tiny.job(train="pairs.jsonl"))
    previewed, (_, batch) = tiny.jsonl(run.folder / "preview_first_batch.jsonl"), received[0]
    assert [(ids.tolist(), labels.tolist()) for ids, labels in read_back(batch)] == [
        (each["input_ids"], each["labels"]) for each in previewed
    ]
    assert batch["input_ids"].numel() < sum(each["input_len"] for each in previewed) / 3
    assert "% of a step's tokens repeat" in capsys.readouterr().out
    plain = finetune.run(**tiny.job(train="pairs.jsonl", plain=True))
    for key in ("loss", "grad_norm", "eval_loss"):
        assert tiny.history(run, key) == pytest.approx(tiny.history(plain, key), rel=1e-4)
