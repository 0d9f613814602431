"""A job from a few rows, through the real preparation."""

import json
from pathlib import Path

from small_tokenizers import build

from finetune.data.plan import make_plan
from finetune.data.prepare import prepare
from finetune.job import Job
from finetune.settings import Settings


def write_rows(stem, rows):
    """Strings become the lines of a .txt file, and anything else the rows of a .jsonl file."""
    is_text = all(isinstance(row, str) for row in rows)
    path = Path(f"{stem}.txt" if is_text else f"{stem}.jsonl")
    path.write_text("".join(f"{row if is_text else json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return str(path)


def make_job(rows, valid=None, tokenizer=None, **settings):
    """Every row is trained on: without `valid`, validation gets a row of its own."""
    if valid is None and isinstance(rows[0], str):
        valid = ["A line apart."]
    elif valid is None:
        valid = [(talk if "messages" in rows[0] else qa)("A question apart?", "Its answer.")]
    tokenizer = tokenizer or build()
    settings = Settings(train=write_rows("data", rows), valid=write_rows("held", valid), **settings)
    data = prepare(settings, tokenizer, settings.max_length or 4096, [])
    plan = make_plan(settings, len(data.train))
    rates = [5e-5 * (1 - step / plan.steps) for step in range(plan.steps)]
    return Job(settings, tokenizer, data, plan, rates, {"model": "a small one"}, tokenizer.model_max_length)


def qa(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def talk(*turns, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    roles = ["user", "assistant"] * len(turns)
    return {"messages": opening + [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]}


def sums(count):
    return [qa(f"What is {number} and {number}?", f" It makes {2 * number}.") for number in range(count)]
