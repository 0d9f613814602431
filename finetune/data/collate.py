"""The one batch format, and the way back from it.

A batch is rows of tokens, cut into segments, and a list of (position, target) pairs: the hidden state at
each position is trained to predict its target. Positions index the rows laid end to end. A sequence is a segment
with its ancestors. Padding belongs to no sequence and has no targets, so the id that fills it does not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune.data import prefixes
from finetune.data.encoded import IGNORED, Encoded, EncodedSet

Batch = dict[str, Any]

# Kernel libraries keep a plan for each shape that they meet, so flat rows come in few lengths.
ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Size:
    tokens: int  # that are computed, padding aside
    shape: tuple[int, int]
    attention: int  # pairs of a query and a key

    @property
    def positions(self) -> int:
        return self.shape[0] * self.shape[1]


@dataclass(frozen=True)
class Layout:
    """How a step is cut into micro-batches and laid out. It never changes what the step trains on."""

    flat: bool
    max_tokens: int
    share: bool = False  # common prefixes, in a flat row
    boundary: int = 0  # parts longer than this are kept from those that are not

    def cut(self, data: EncodedSet, parts: np.ndarray) -> list[np.ndarray]:
        """Group these parts into micro-batches within the budget. A part over it gets one to itself."""
        long = data.lengths[parts] > self.boundary
        if long.any() and not long.all():
            return [*Layout.cut(self, data, parts[long]), *Layout.cut(self, data, parts[~long])]
        lengths = data.lengths[parts].tolist()
        groups = self._by_prefix([data.ids(each) for each in parts]) if self.share else self._by_length(lengths)
        return [parts[sorted(group)] for group in groups]

    def _by_length(self, lengths: list[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        used: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
            # Longest first: a padded group's first member sets its width.
            for place in range(max(0, len(groups) - 16), len(groups)):
                cost = lengths[index] if self.flat else lengths[groups[place][0]]
                if used[place] + cost <= self.max_tokens:
                    groups[place].append(index)
                    used[place] += cost
                    break
            else:
                groups.append([index])
                used.append(lengths[index])
        return groups

    def _by_prefix(self, sequences: list[np.ndarray]) -> list[list[int]]:
        order, shared = prefixes.in_order(sequences)
        groups: list[list[int]] = []
        used = 0
        for index, common in zip(order, [0, *shared], strict=False):
            # The tree may pass over a saving that is too small, so that much is not counted on.
            cost = len(sequences[index]) - max(0, common - prefixes.LEAST_SAVING)
            if not groups or used + cost > self.max_tokens:
                groups.append([])
                used, cost = 0, len(sequences[index])
            groups[-1].append(index)
            used += cost
        return groups

    def _shape(self, lengths: list[int]) -> tuple[int, int]:
        if self.flat:
            return 1, -(-sum(lengths) // ROW_MULTIPLE) * ROW_MULTIPLE
        return len(lengths), max(lengths, default=0)

    def size(self, data: EncodedSet, parts: np.ndarray) -> Size:
        """Of the micro-batch of these parts."""
        lengths = keys = data.lengths[parts].tolist()
        if self.share:
            segments, _ = prefixes.tree([data.ids(each) for each in parts])
            lengths, keys = [each.end - each.begin for each in segments], [each.end for each in segments]
        rows, width = self._shape(lengths)
        attention = sum(a * b for a, b in zip(lengths, keys, strict=True)) if self.flat else rows * width * width
        return Size(sum(lengths), (rows, width), attention)

    def collate(self, parts: Sequence[Encoded]) -> Batch:
        """Two tables stay on the host, as NumPy: `segments` (start, length, parent), and for each of the parts
        `sequences` (its last segment, its number of targets). Targets are in the order of the parts."""
        segments, last = (prefixes.tree if self.share else prefixes.apart)([part.input_ids for part in parts])
        lengths = [each.end - each.begin for each in segments]
        rows, width = self._shape(lengths)
        starts = np.cumsum([0, *lengths])[:-1] if self.flat else np.arange(rows) * width
        table = np.column_stack([starts, lengths, [each.parent for each in segments]]).astype(np.int64)
        input_ids, position_ids = np.zeros((2, rows * width), np.int64)
        for each, start, length in zip(segments, starts, lengths, strict=True):
            input_ids[start : start + length] = parts[each.sequence].input_ids[each.begin : each.end]
            position_ids[start : start + length] = np.arange(each.begin, each.end)
        before = [places(table, end)[:-1][part.trained[1:]] for part, end in zip(parts, last, strict=True)]
        targets = _joined([part.input_ids[part.trained] for part in parts])
        return {
            "input_ids": torch.from_numpy(input_ids).view(rows, width),
            "position_ids": torch.from_numpy(position_ids).view(rows, width),
            "segments": table,
            "sequences": np.column_stack([last, [len(each) for each in before]]).astype(np.int64),
            "target_positions": _joined(before),
            # The Trainer counts a step's targets from `shift_labels`, but only if `labels` is there too.
            "labels": targets,
            "shift_labels": targets,
            "target_count": torch.tensor([len(targets)]),
        }


def _joined(arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *arrays]))


def places(segments: np.ndarray, last: int) -> np.ndarray:
    """Where each token lies of the sequence that ends with this segment."""
    spans = []
    while last >= 0:
        start, length, last = segments[last]
        spans.append(np.arange(start, start + length))
    return np.concatenate(spans[::-1])


def micro_batches(data: EncodedSet, examples: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """The indices of the parts in each micro-batch of a step with these examples."""
    return layout.cut(data, data.parts_of(examples))


def read_back(batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids and labels of each sequence, from nothing but what the model's forward receives."""
    input_ids, position_ids, positions, targets = (
        batch[key].cpu().numpy().ravel() for key in ("input_ids", "position_ids", "target_positions", "labels")
    )
    sequences, taken = [], 0
    for last, count in batch["sequences"]:
        ids = input_ids[places(batch["segments"], last)]
        labels = np.full(len(ids), IGNORED)
        labels[position_ids[positions[taken : taken + count]] + 1] = targets[taken : taken + count]
        sequences.append((ids, labels))
        taken += count
    return sequences


@dataclass(frozen=True)
class Placed:
    """A sequence read back from the collator's tensors, with its place in them."""

    source: str
    part: int
    input_ids: np.ndarray
    labels: np.ndarray
    batch_item: int  # the example's place in the step, from 0; the parts of a conversation share it
    micro_batch: int
    shape: tuple[int, int]  # of that micro-batch's tensors, padding included
    row: int
    start: int  # of its tokens after the shared ones
    shared: int = 0  # how many of its first tokens lie earlier in the row, with another sequence


def place_step(data: EncodedSet, examples: np.ndarray, layout: Layout) -> list[Placed]:
    """Collate a step as training does, and read it back, in the order of the step."""
    items = {int(example): item for item, example in enumerate(examples)}
    placed = []
    for number, indices in enumerate(micro_batches(data, examples, layout)):
        parts = [data.part(index) for index in indices]
        batch = layout.collate(parts)
        (rows, width), sequences, filled = batch["input_ids"].shape, read_back(batch), 0
        owners = np.searchsorted(data.offsets, indices, side="right") - 1
        for at in np.argsort(batch["sequences"][:, 0], kind="stable"):
            spots = places(batch["segments"], batch["sequences"][at, 0])
            shared, filled = int((spots < filled).sum()), int(spots[-1]) + 1
            row = (filled - 1) // width
            place = number, (rows, width), row, filled - (len(spots) - shared) - row * width, shared
            part, (ids, labels) = parts[at], sequences[at]
            placed.append(Placed(part.source, part.part, ids, labels, items[int(owners[at])], *place))
    return sorted(placed, key=lambda each: (each.batch_item, each.part))


def shared_share(data: EncodedSet, steps: Sequence[np.ndarray], max_tokens: int) -> float:
    """The share of these steps' tokens that need not be computed, if common prefixes are computed once."""
    layout = Layout(True, max_tokens, share=True)
    groups = [group for examples in steps for group in micro_batches(data, examples, layout)]
    computed = sum(layout.size(data, each).tokens for each in groups)
    return 1 - computed / int(data.lengths[np.concatenate(groups)].sum())
