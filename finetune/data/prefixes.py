"""Sequences as a prefix tree, so that a run of tokens that begins several of them is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

# A segment has a cost of its own in every layer, so a shared one must save at least this many tokens.
LEAST_SAVING = 16


@dataclass(frozen=True)
class Segment:
    sequence: int  # one that has these tokens
    begin: int  # where in it they begin and end
    end: int
    parent: int  # the segment before it, or -1


def in_order(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """An order that brings common prefixes together, and how much each sequence shares with the next."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    return order, [_common(sequences[a], sequences[b]) for a, b in pairwise(order)]


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def apart(sequences: Sequence[np.ndarray]) -> tuple[list[Segment], list[int]]:
    return [Segment(index, 0, len(each), -1) for index, each in enumerate(sequences)], [*range(len(sequences))]


def tree(sequences: Sequence[np.ndarray]) -> tuple[list[Segment], list[int]]:
    """The segments, depth first, and the last segment of each sequence."""
    order, shared = in_order(sequences)
    segments: list[Segment] = []
    last = [-1] * len(sequences)
    pending = [(0, len(order), 0, -1)] if order else []  # a range of the order, the tokens laid down, their segment
    while pending:
        low, high, depth, parent = pending.pop()
        first, alone = order[low], high - low == 1
        common = len(sequences[first]) if alone else min(shared[low : high - 1])
        if common > depth and (alone or (common - depth) * (high - low - 1) >= LEAST_SAVING):
            segments.append(Segment(first, depth, common, parent))
            depth, parent = common, len(segments) - 1
        if alone:
            last[first] = parent
            continue
        edges = [low, *(at + 1 for at in range(low, high - 1) if shared[at] == common), high]
        pending += [(a, b, depth, parent) for a, b in reversed([*pairwise(edges)])]
    return segments, last
