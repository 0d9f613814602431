"""A map of a step's tensors: where each sequence, its trained tokens and the padding lie."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from finetune.data.collate import Placed
from finetune.data.encoded import IGNORED


@dataclass(frozen=True)
class Segment:
    sequence: Placed
    trained: list[tuple[int, int]]  # the start and length of each trained stretch, within its unshared tokens


@dataclass(frozen=True)
class MicroBatch:
    number: int
    shape: tuple[int, int]
    tokens: int  # without the padding
    rows: list[tuple[list[Segment], int]]  # the sequences drawn, and the column at which the padding starts


def tensor_map(step: list[Placed], most: int) -> list[MicroBatch]:
    """As much of the step, in the tensors' order, as `most` sequences; one of many turns counts as several."""
    ordered = sorted(step, key=lambda each: (each.micro_batch, each.row, each.start, len(each.labels) - each.shared))
    batches = []
    for number, members in groupby(ordered, key=lambda each: each.micro_batch):
        sequences, rows = list(members), []
        for _, row_members in groupby(sequences, key=lambda each: each.row):
            in_row, segments = list(row_members), []
            for sequence in in_row:
                edges = np.flatnonzero(
                    np.diff(sequence.labels[sequence.shared :] != IGNORED, prepend=False, append=False)
                )
                most -= 1 + len(edges) // 32
                if most < 0:
                    break
                segments.append(
                    Segment(sequence, [(start, end - start) for start, end in edges.reshape(-1, 2).tolist()])
                )
            if segments:
                rows.append((segments, in_row[-1].start + len(in_row[-1].labels) - in_row[-1].shared))
        if not rows:
            break
        batches.append(
            MicroBatch(number, sequences[0].shape, sum(len(each.labels) - each.shared for each in sequences), rows)
        )
    return batches
