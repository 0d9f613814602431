"""Stops a run whose numbers have broken or whose loss diverges, before it can crowd out a good checkpoint."""

import math
from itertools import islice
from statistics import median
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from finetune.data.collate import micro_batches
from finetune.errors import Failure
from finetune.training import checkpoints, ranks
from finetune.training.job import DIVERGING
from finetune.training.session import Session

# The loss scale starts at 2**16 and halves with each skipped step; by now it is far below 1.
MOST_SKIPPED_IN_A_ROW = 20
# Spikes that heal last fewer steps than half of this.
WINDOW = 30
LOOK_EVERY = 10
# A loss that begins near 0 doubles for no reason; two nats more is a perplexity seven times as high.
LEAST_RISE = 2.0

History = list[dict[str, Any]]


def _start(history: History) -> list[float]:
    """The untrained model's losses: on the validation data, and on step 1."""
    return [each[key] for each in history[:2] for key in ("eval_loss", "loss") if key in each]


def _ceiling(history: History) -> float:
    start = max(_start(history))
    return start + max(start, LEAST_RISE)


def _latest(history: History, count: int) -> History:
    return list(islice((each for each in reversed(history) if "loss" in each), count))[::-1]


def looks_wrong(history: History) -> bool:
    return any(each.get(key, 0) > _ceiling(history) for each in history[-2:] for key in ("loss", "eval_loss"))


def onset(history: History) -> int | None:
    """If most of the latest steps, and of the very latest, are far worse than no training: the first such step."""
    latest = _latest(history, WINDOW)
    losses, ceiling = [each["loss"] for each in latest], _ceiling(history)
    if len(latest) < WINDOW or min(median(losses), median(losses[-LOOK_EVERY:])) <= ceiling:
        return None
    return next(each["step"] for each in latest if each["loss"] > ceiling)


def failure(session: Session, step: int, what: str, otherwise: str = "") -> Failure:
    job, good = session.job, checkpoints.last_good(checkpoints.sealed(session.folder))
    lines = [f"at step {step} {what}"]
    if step:
        lines.append(f"its examples: {', '.join(job.sources_of(step))}")
    lines.append(f"the last good checkpoint is {good.path(session.folder)}" if good else "no good checkpoint was saved")
    precision = ", or --precision bf16 or fp32" if session.forward.precision == "fp16" else ""
    return Failure("\n  ".join(lines), f"look at those examples, and try a lower --learning-rate{precision}{otherwise}")


class Guard(TrainerCallback):
    """Every process has the same logs, and so comes to the same verdict."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        step, history = state.global_step, state.log_history
        if problem := self._broken(history, logs):
            raise ranks.shared(failure(self.session, step, problem))
        watched = "loss" in logs and step % LOOK_EVERY == 0 and DIVERGING not in self.session.job.settings.allow
        first = onset(history) if watched else None
        if first and (again := self.session.with_the_model(self._step_1_again)) > _ceiling(history):
            problem = (
                f"the loss began to diverge: by step {step} it is {logs['loss']:.2f}, and on the examples of step 1 "
                f"it has gone from {_start(history)[-1]:.2f} to {again:.2f}"
            )
            raise ranks.shared(failure(self.session, first, problem, f"; --allow {DIVERGING} carries on"))

    def _broken(self, history: History, logs: dict[str, Any]) -> str | None:
        for key, name in (("loss", "loss"), ("eval_loss", "eval loss")):
            if not math.isfinite(logs.get(key, 0.0)):
                return f"the {name} is {logs[key]}"
        if math.isfinite(logs.get("grad_norm", 0.0)):
            return None
        if self.session.forward.precision != "fp16":
            return f"the gradient's norm is {logs['grad_norm']}"
        history[-1] |= {"skipped": True, "grad_norm": None}
        if sum("skipped" in each for each in _latest(history, MOST_SKIPPED_IN_A_ROW)) == MOST_SKIPPED_IN_A_ROW:
            return f"the gradient has overflowed fp16 {MOST_SKIPPED_IN_A_ROW} times in a row"
        return None

    def _step_1_again(self) -> float:
        """A stretch of hard examples raises the loss too; only broken weights raise it on the same examples."""
        session, data = self.session, self.session.job.data.train
        groups = micro_batches(data, session.job.plan.examples_of(1), session.layout)
        return torch.cat([session.forward.losses([*map(data.part, group)]) for group in groups]).mean().item()
