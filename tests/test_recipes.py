"""Each recipe, by the commands in its own comment, on a tiny model and local data."""

import json
import re
import shlex
import shutil
from pathlib import Path

import datasets
import pytest
import tiny
import trained
import yaml

import finetune
from finetune.cli import main

SUMS = [{"question": f"{n} and 2?", "answer": f"{n}+2\n#### {n + 2}"} for n in range(24)]
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture
def follow():
    shutil.copytree(tiny.ROOT / "recipes", "recipes")
    config = Path(shutil.copytree(tiny.folder(), "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2048}))

    def follow(name, *flags):
        for command in re.findall(r"^# +finetune (.*)", Path(f"recipes/{name}.yaml").read_text(), re.MULTILINE):
            small = ["--model", "model", "--device", "cpu", "--precision", "fp32", *flags] * command.startswith("run")
            assert main([*shlex.split(command), *small]) == 0
        return [finetune.Run.open(each.parent) for each in sorted(Path("runs").rglob("run.json"))]

    return follow


@pytest.fixture
def gsm8k(monkeypatch):
    def load_dataset(*name):
        assert name == ("openai/gsm8k", "main")
        return datasets.DatasetDict(train=datasets.Dataset.from_list(SUMS))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


def first_example(run):
    return tiny.jsonl(run.folder / "preview_samples.jsonl")[0]


def test_text_lines_are_tuned_in_full_with_8_bit_adamw(follow):
    tiny.data()
    (run,) = follow("text-lines", "--max-steps", "2")
    assert (run.record["choices"]["optim"], run.record["format"]["max_length"]) == ("adamw_bnb_8bit", 512)
    assert run.record["parameters"]["trainable"] == run.record["parameters"]["total"]


def test_multiple_choice_trains_the_thought_and_label_and_counts_the_rows_that_are_too_long(follow):
    rows = [{"prompt": f"Is {n} odd? A. no B. yes", "thought": "Halve it.", "answer": "AB"[n % 2]} for n in range(20)]
    trained.write_rows("choices.jsonl", [*rows, rows[0] | {"thought": "hm? " * 2000}])
    Path("model/chat_template.jinja").write_text(THINKING)
    (run,) = follow("multiple-choice", "--max-new-tokens", "2")
    assert re.fullmatch(r"<think>Halve it.</think>[AB]<\|end\|><\|eos\|>", first_example(run)["decoded_labels"])
    assert run.record["data"]["train"]["input"]["rows"]["left_out"] == {"too-long": 1}
    assert (run.metrics["metric"], run.metrics["accuracy"], run.record["plan"]["learning_rate"]) == ("choice", 0, 1e-4)


@pytest.mark.parametrize(("name", "method"), [("gsm8k", "lora"), ("latent", "latent")])
def test_gsm8k_is_trained_as_questions_and_answers(follow, gsm8k, name, method):
    (run,) = follow(name, "--compile", "false")
    assert re.fullmatch(r"Q: \d+ and 2\?\nA: \d+\+2\n#### \d+<\|eos\|>", first_example(run)["decoded_input"])
    assert run.record["model"]["method"] == method
    assert run.metrics["eval_loss"] < run.metrics["base_eval_loss"]
    betas = yaml.safe_load((run.folder / "config.yaml").read_text()).get("set")
    assert betas == ({"adam_beta1": 0.9, "adam_beta2": 0.95} if name == "latent" else None)


def test_four_methods_end_in_one_table(follow, capsys):
    trained.write_rows("train.jsonl", SUMS[:16])
    trained.write_rows("test.jsonl", SUMS[16:])
    dora, full, ia3, lora = (
        each.record["parameters"]["trainable"] for each in follow("methods", "--max-new-tokens", "2")
    )
    assert ia3 < lora < dora < full
    header, *rows = capsys.readouterr().out.splitlines()[-5:]
    assert "test accuracy" in header
    assert [(row.split()[0], row.count("%")) for row in rows] == [(name, 2) for name in ("dora", "full", "ia3", "lora")]
