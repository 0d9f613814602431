"""Which examples a preview shows. All of them are read back from the collator's tensors."""

from collections.abc import Iterator

import numpy as np

from finetune.data.collate import Layout, Placed, place_step, read_back
from finetune.data.encoded import IGNORED, EncodedSet
from finetune.errors import InputError
from finetune.job import Job
from finetune.terminal import plural

# An example's ids and labels are the same in every layout; only its place differs.
_ANY_LAYOUT = Layout(flat=True, max_tokens=1 << 16)
_EXAMPLES_AT_ONCE = 64


def read(data: EncodedSet, examples: np.ndarray) -> Iterator[Placed]:
    """The parts of these examples, in order, a few in memory at a time."""
    for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
        yield from place_step(data, examples[start : start + _EXAMPLES_AT_ONCE], _ANY_LAYOUT)


def read_part(data: EncodedSet, index: int) -> Placed:
    part = data.part(index)
    batch = _ANY_LAYOUT.collate([part])
    [(input_ids, labels)] = read_back(batch)
    return Placed(part.source, part.part, input_ids, labels, 0, 0, tuple(batch["input_ids"].shape), 0, 0)


def first_examples(job: Job) -> np.ndarray:
    """The first --preview-samples training examples, which are easy to hold against the file."""
    wanted, total = job.settings.preview_samples, len(job.data.train)
    return np.arange(total if wanted == "all" else min(wanted, total))


def chosen_step(job: Job) -> int:
    step = 1 if job.settings.step is None else job.settings.step
    if not 1 <= step <= job.plan.steps:
        raise InputError(
            f"there is no --step {step}: this run has {plural(job.plan.steps, 'step')}",
            f"choose a step from 1 to {job.plan.steps}",
        )
    return step


def name(sequence: Placed) -> str:
    return f"{sequence.source}, part {sequence.part}" if sequence.part else sequence.source


def size(sequence: Placed) -> str:
    return f"{plural(len(sequence.labels), 'token')}, {np.count_nonzero(sequence.labels != IGNORED):,} trained"
