"""The examples on the page: flagged ones, those of the steps shown, the shortest, the longest and random ones."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from finetune.checks import Finding
from finetune.data.collate import Placed
from finetune.job import Job
from finetune.previews import samples
from finetune.previews.tokens import Piece, Speller

FLAGGED_FOR_EACH_FINDING = 5
FLAGGED = 60
FROM_A_STEP = 32
EXTREMES = 3
RANDOM = 12


@dataclass(frozen=True)
class Card:
    id: str
    sequence: Placed
    pieces: list[Piece]
    is_validation: bool
    groups: list[str] = field(default_factory=list)  # why it is shown
    findings: dict[str, str] = field(default_factory=dict)  # the detail, by the name of the check


def gallery(job: Job, findings: list[Finding], steps: dict[int, list[Placed]]) -> list[Card]:
    """A sequence that is chosen for several reasons has one card."""
    speller = Speller(job.tokenizer)
    cards: dict[tuple[bool, str, int], Card] = {}

    def add(sequence: Placed, group: str, is_validation: bool = False) -> Card:
        key = (is_validation, sequence.source, sequence.part)
        if key not in cards:
            pieces = speller.pieces(sequence.input_ids, sequence.labels)
            cards[key] = Card(f"example-{len(cards) + 1}", sequence, pieces, is_validation)
        if group not in cards[key].groups:
            cards[key].groups.append(group)
        return cards[key]

    flagged = [(finding.name, row) for finding in findings for row in finding.rows[:FLAGGED_FOR_EACH_FINDING]][:FLAGGED]
    found = _find(job, [row["source"] for _, row in flagged])
    for name, row in flagged:
        for sequence, is_validation in found.get(row["source"], []):
            add(sequence, "flagged", is_validation).findings[name] = row["detail"]
    for step, sequences in steps.items():
        for sequence in sequences[:FROM_A_STEP]:
            add(sequence, f"step {step}")
    train = job.data.train
    by_length = np.argsort(train.lengths, kind="stable")
    random = np.random.default_rng(job.settings.seed).choice(len(by_length), min(RANDOM, len(by_length)), replace=False)
    for group, parts in {
        "shortest": by_length[:EXTREMES],
        "longest": by_length[::-1][:EXTREMES],
        "random": random,
    }.items():
        for part in parts:
            add(samples.read_part(train, part), group)
    return list(cards.values())


def _find(job: Job, sources: list[str]) -> dict[str, list[tuple[Placed, bool]]]:
    """The first and last part of each of these rows. One that was left out has none."""
    found: dict[str, list[tuple[Placed, bool]]] = {}
    for data in (job.data.train, job.data.valid):
        column = data.table["source"]
        which = pc.index_in(column, value_set=pa.array(sources, column.type)).fill_null(-1).to_numpy()
        for place in np.unique(which[which >= 0]):
            parts = np.unique(np.flatnonzero(which == place)[[0, -1]])
            found.setdefault(
                sources[place], [(samples.read_part(data, part), data is job.data.valid) for part in parts]
            )
    return found
