"""How long a run's steps, evaluations and answers will take, from a sample of each."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from finetune.data.encoded import Encoded, EncodedSet
from finetune.model import hardware
from finetune.results import answers
from finetune.results.exam import Exam
from finetune.training import ranks
from finetune.training.batches import Survey
from finetune.training.stage import Stage

# Micro-batches are timed until there are this many, or one more would take them over this share of the run's time.
MOST_TIMED, TIMED_SHARE = 12, 0.08


def _timed(stage: Stage, action: Callable[..., Any], *arguments: Any) -> float:
    hardware.synchronize(stage.device)
    start = time.perf_counter()
    action(*arguments)
    hardware.synchronize(stage.device)
    return time.perf_counter() - start


def _scaled(
    stage: Stage, action: Callable[..., Any], data: EncodedSet, groups: list[np.ndarray], positions: int
) -> float:
    """The seconds for so many positions, from some of these micro-batches. The median ignores a hiccup."""
    rates: list[float] = []
    timed = 0
    for group in groups[:MOST_TIMED]:
        size = stage.session.layout.size(data, group).positions
        if (timed := timed + size) > TIMED_SHARE * positions and rates:
            break
        rates.append(_timed(stage, action, [*map(data.part, group)]) / size)
    return float(np.median(rates) * positions)


def time_steps(stage: Stage, whole: Survey, steps_done: int) -> float:
    """Time the micro-batches of some middling steps, and scale that by size."""
    data, plan, layout = stage.data.train, stage.session.job.plan, stage.session.layout
    middling = np.argsort(np.abs(whole.positions - np.median(whole.positions)), kind="stable")[:MOST_TIMED]
    groups = [group for step in middling for group in layout.of_step(data, plan, int(step) + 1)[0]]

    def micro_batch(parts: Sequence[Encoded]) -> None:
        if whole.accumulation == 1:
            stage.model.zero_grad()
        stage.backward(parts)

    seconds = _scaled(stage, micro_batch, data, groups, int(whole.positions[steps_done:].sum()))
    return seconds + _timed(stage, stage.step) * (plan.steps - steps_done)


def time_evaluation(stage: Stage) -> float:
    data, layout = stage.data.valid, stage.session.layout
    groups = layout.deal(data, np.arange(len(data.lengths)))[0]
    positions = sum(layout.size(data, group).positions for group in groups)
    return _scaled(stage, stage.session.forward.losses, data, groups[(len(groups) - 1) // 2 :], positions)


def time_answers(stage: Stage, exam: Exam, eval_seconds: float) -> float:
    """Of answers that run to their limit. Prompts cost what validation tokens do; a few new tokens are timed."""
    answerers = 1 if stage.session.sharded else ranks.count()
    prompts, budget = [each.prompt for each in exam.questions][::answerers], stage.session.max_batch_tokens
    if not (batches := list(answers.batches(stage.model, prompts, exam.limits, budget))):
        return 0.0
    tokens = 1 + exam.limits.max_new_tokens // 32
    ends = [prompts[each][-1:] for each in batches[(len(batches) - 1) // 2]]
    limits = replace(exam.limits, max_new_tokens=tokens)
    per_token = _timed(stage, answers.answer_all, stage.session.forward, ends, limits, budget) / tokens
    reading = eval_seconds * ranks.count() * sum(map(len, prompts)) / int(stage.data.valid.lengths.sum())
    return reading + per_token * sum(exam.limits.room_after(prompts[each[0]]) for each in batches)
