"""Exported models, read by Transformers alone."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
import torch
import trained
from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune
from finetune import InputError
from finetune.data.store import open_set
from finetune.model import adapters


def loss_of(folder, run):
    data = open_set(run.folder / "validation.arrow")
    with torch.no_grad():
        return tiny.one_by_one(AutoModelForCausalLM.from_pretrained(folder), [*map(data.part, range(len(data)))]).item()


@pytest.mark.parametrize(("name", "tied"), [("pairs", False), ("chat", True), ("head", False)])
def test_an_export_has_the_loss_of_its_run_and_names_no_path(name, tied):
    run = trained.run(name)
    figures = finetune.export(run.folder, to="out/model")
    for loss in (loss_of("out/model", run), figures["eval_loss"], figures["trained_eval_loss"]):
        assert loss == pytest.approx(run.metrics["eval_loss"], rel=1e-4)
    model = AutoModelForCausalLM.from_pretrained("out/model")
    assert (model.dtype, model.lm_head.weight is model.model.embed_tokens.weight) == (torch.float32, tied)
    assert model.config.use_cache
    assert [each.name for each in Path("out").iterdir()] == ["model"]
    assert f"{figures['eval_loss']:.4f}" in Path("out/model/README.md").read_text()
    assert not any(tempfile.gettempdir().encode() in each.read_bytes() for each in Path("out/model").iterdir())
    answers = [finetune.generate(each, "Send 3 mugs", max_new_tokens=8) for each in ("out/model", run.folder)]
    assert answers[0] == answers[1]
    if name == "chat":
        tokenizer = AutoTokenizer.from_pretrained("out/model")
        assert tokenizer.chat_template == tiny.CHAT_TEMPLATE
        assert tiny.VOCABULARY <= tokenizer.convert_tokens_to_ids("<|end|>") in model.generation_config.eos_token_id


def test_qlora_is_merged_into_the_base_that_does_better():
    run = trained.run("qlora")
    losses = finetune.export(run.folder, to="out")["eval_loss_by_base"]
    assert losses["dequantised"] == pytest.approx(run.metrics["eval_loss"], rel=1e-4)
    assert losses["original"] != pytest.approx(losses["dequantised"], rel=1e-4)
    assert loss_of("out", run) == pytest.approx(min(losses.values()), rel=1e-5)


def test_a_run_in_16_bits_is_checked_in_the_arithmetic_of_its_export():
    run = finetune.run(**tiny.job(method="qlora", precision="bf16", max_steps=1))
    figures = finetune.export(run.folder, to="out")
    assert figures["eval_loss_by_base"]["dequantised"] == pytest.approx(figures["trained_eval_loss"], rel=1e-6)


def test_an_adapter_away_from_its_run_exports_in_16_bits(capsys):
    run = trained.run("qlora")
    shutil.copytree(run.final, "adapter")
    Path("out").mkdir()
    assert finetune.export("adapter", to="out", dtype="bf16")["base"] == "dequantised"
    assert "one sample sentence" in capsys.readouterr().out
    config = json.loads(Path("out/config.json").read_text())
    assert (config["dtype"], config.get("quantization_config")) == ("bfloat16", None)
    assert loss_of("out", run) == pytest.approx(run.metrics["eval_loss"], rel=1e-2)


def test_a_method_that_cannot_be_merged_leaves_nothing():
    with pytest.raises(InputError, match="PROMPT_TUNING adapter cannot be merged"):
        finetune.export(trained.run("prompt").folder, to="out")
    assert not list(Path().iterdir())


def test_a_merge_that_loses_the_adapter_fails_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(adapters, "merge", lambda model: model.unload())
    with pytest.raises(finetune.Failure, match="not the trained model"):
        finetune.export(trained.run("head").folder, to="out")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("to", ["out", "out/notes.txt", "."])
def test_nothing_is_overwritten(to):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        finetune.export(trained.run("text").folder, to=to)
    assert Path("out/notes.txt").read_text() == "mine"
