"""Scoring generated answers against the examples' own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from finetune import terminal
from finetune.data.dialect import CLOSE
from finetune.data.encoded import Encoded, EncodedSet
from finetune.errors import InputError
from finetune.model.forward import Forward
from finetune.results.answers import Answer, Limits, answer_all, text_after

# From an answer, the value that is compared, if it has one.
Metric = Callable[[str], str | None]

_NUMBER = re.compile(r"(?:(?<![\w)])[-−][$€£]?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
# The surest sign first. A bare A or I before a word is English, and no label.
_CHOICES = (
    re.compile(r"(?i:answer)(?: is)?\W{1,6}(?!I [a-z])([A-Z])(?![\w'’])"),
    re.compile(r"\A\W{0,3}([A-Z])(?:[.):]|\W*\Z)"),
    re.compile(r"(?<![\w'’])(?![AI] [a-z])([A-Z])(?![\w'’])"),
)


def _number(text: str) -> str | None:
    """The first number after GSM8K's ####, else the last."""
    numbers = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)
    if not numbers:
        return None
    value = Decimal(re.sub(r"[,$€£]", "", numbers[-1]).replace("−", "-"))
    digits = f"{value:f}" if value else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _choice(text: str) -> str | None:
    return next((found[-1] for pattern in _CHOICES if (found := pattern.findall(text))), None)


def choose_metric(name: str | None, pattern: str | None) -> Metric | None:
    if name != "regex":
        if pattern is not None:
            raise InputError("--pattern has no effect without --metric regex", "add that, or leave --pattern out")
        metrics: dict[str, Metric] = {"exact": str.strip, "number": _number, "choice": _choice}
        return metrics[name] if name else None
    if not pattern:
        raise InputError("--metric regex needs a pattern", r"give one, such as --pattern 'count=(\d+)'")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"--pattern is not a regular expression: {error}", "mend it; Python's syntax applies"
        ) from None

    def last_match(text: str) -> str | None:
        matches = list(compiled.finditer(text))
        return matches[-1][min(compiled.groups, 1)] if matches else None

    return last_match


def _value(metric: Metric, answer: str) -> str | None:
    return metric(answer.rpartition(CLOSE)[2].strip())


@dataclass(frozen=True)
class Question:
    example: int
    prompt: list[int]
    reference: str
    expected: str


@dataclass(frozen=True)
class Graded:
    reference: str
    prediction: str
    expected: str
    found: str | None
    correct: bool
    stopped: bool


def trained_texts(part: Encoded, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> list[tuple[int, str]]:
    """Where each run of trained tokens starts, and its text without stop tokens."""
    ids = part.input_ids.tolist()
    spans = np.flatnonzero(np.diff(part.trained, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [
        (start, text_after(tokenizer, ids[:start], [each for each in ids[start:end] if each not in stop_ids]))
        for start, end in spans
    ]


def questions(
    data: EncodedSet, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], metric: Metric
) -> list[Question]:
    """Each example's last reply, and all that comes before it. Plain text has no prompt, and gives no question."""
    prompted = pc.fill_null_forward(pc.not_equal(data.table["context"], "")).to_pylist()
    asked, without_value = [], []
    for example, index in enumerate(data.offsets[1:] - 1):
        if prompted[index]:
            part = data.part(index)
            start, reference = trained_texts(part, tokenizer, stop_ids)[-1]
            if (expected := _value(metric, reference)) is None:
                without_value.append(part.source)
            else:
                asked.append(Question(example, part.input_ids[:start].tolist(), reference, expected))
    if without_value:
        raise InputError(
            f"--metric finds nothing to compare in the answer of {terminal.plural(len(without_value), 'example')}\n"
            f"  {', '.join(without_value[:3])}{', ...' * (len(without_value) > 3)}",
            "mend these rows, or use another --metric or --pattern",
        )
    if not asked:
        raise InputError(
            "--metric needs prompts to answer, and the examples are plain text, which has none",
            "leave out --metric, or give prompts and completions, or conversations",
        )
    return asked


def grade(question: Question, answer: Answer, tokenizer: PreTrainedTokenizerBase, metric: Metric) -> Graded:
    prediction = text_after(tokenizer, question.prompt, answer.ids)
    still_reasoning = CLOSE in question.reference and CLOSE not in prediction and not answer.stopped
    found = None if still_reasoning else _value(metric, prediction)
    return Graded(question.reference, prediction, question.expected, found, found == question.expected, answer.stopped)


def answer_and_grade(
    forward: Forward,
    asked: list[Question],
    tokenizer: PreTrainedTokenizerBase,
    metric: Metric,
    limits: Limits,
    budget: int,
) -> dict[int, Graded]:
    """By example."""
    with terminal.progress("answering", len(asked)) as update:
        answers = answer_all(forward, [each.prompt for each in asked], limits, budget, update)
    return {each.example: grade(each, answer, tokenizer, metric) for each, answer in zip(asked, answers, strict=True)}


def summarise(graded: Sequence[Graded]) -> dict[str, Any]:
    return {
        "answered": len(graded),
        "accuracy": sum(each.correct for each in graded) / len(graded),
        "stopped": sum(each.stopped for each in graded) / len(graded),
    }
