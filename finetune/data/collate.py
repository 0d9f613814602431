"""The one batch format, and the way back from it.

A batch is rows of tokens, cut into segments, and a list of (position, target) pairs: the hidden state at
each position is trained to predict its target. Positions index the rows laid end to end. Padding belongs
to no example and has no targets, so the id that fills it does not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from finetune.data.encoded import IGNORED, Encoded, EncodedSet

Batch = dict[str, Any]

# Kernel libraries keep a plan for each shape that they meet, so flat rows come in few lengths.
ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Layout:
    """How a step is cut into micro-batches and laid out. It never changes what the step trains on."""

    flat: bool
    max_tokens: int

    def cut(self, lengths: np.ndarray) -> list[list[int]]:
        """Group indices into micro-batches within the budget. A sequence over it gets one to itself."""
        sizes = lengths.tolist()
        groups: list[list[int]] = []
        used: list[int] = []
        for index in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
            # Longest first: a padded group's first member sets its width.
            for place in range(max(0, len(groups) - 16), len(groups)):
                cost = sizes[index] if self.flat else sizes[groups[place][0]]
                if used[place] + cost <= self.max_tokens:
                    groups[place].append(index)
                    used[place] += cost
                    break
            else:
                groups.append([index])
                used.append(sizes[index])
        return [sorted(group) for group in groups]

    def shape(self, lengths: Sequence[int]) -> tuple[int, int]:
        if self.flat:
            return 1, -(-sum(lengths) // ROW_MULTIPLE) * ROW_MULTIPLE
        return len(lengths), max(lengths, default=0)

    def collate(self, parts: Sequence[Encoded]) -> Batch:
        """`segments` has a (start, length, parent) row for each part, and stays on the host as NumPy."""
        lengths = [len(part) for part in parts]
        rows, width = self.shape(lengths)
        starts = np.cumsum([0, *lengths])[:-1] if self.flat else np.arange(rows) * width
        input_ids = np.zeros(rows * width, np.int64)
        position_ids = np.zeros(rows * width, np.int64)
        trained = np.zeros(rows * width, bool)
        for part, start in zip(parts, starts, strict=True):
            input_ids[start : start + len(part)] = part.input_ids
            position_ids[start : start + len(part)] = np.arange(len(part))
            trained[start : start + len(part)] = part.trained
        places = np.flatnonzero(trained)
        targets = torch.from_numpy(input_ids[places])
        return {
            "input_ids": torch.from_numpy(input_ids).view(rows, width),
            "position_ids": torch.from_numpy(position_ids).view(rows, width),
            "segments": np.column_stack([starts, lengths, np.full(len(parts), -1)]).astype(np.int64),
            "target_positions": torch.from_numpy(places - 1),
            # The Trainer counts a step's targets from `shift_labels`, but only if `labels` is there too.
            "labels": targets,
            "shift_labels": targets,
            "target_count": torch.tensor([len(places)]),
        }


def micro_batches(data: EncodedSet, examples: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """The indices of the parts in each micro-batch of a step with these examples."""
    parts = data.parts_of(examples)
    return [parts[group] for group in layout.cut(data.lengths[parts])]


def read_back(batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
    """The ids and labels of each sequence, from nothing but what the model's forward receives."""
    input_ids = batch["input_ids"].cpu().numpy().ravel()
    labels = np.full(len(input_ids), IGNORED)
    labels[batch["target_positions"].cpu().numpy() + 1] = batch["labels"].cpu().numpy()
    return [(input_ids[start : start + n], labels[start : start + n]) for start, n, _ in batch["segments"]]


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
    start: int


def place_step(data: EncodedSet, examples: np.ndarray, layout: Layout) -> list[Placed]:
    """Collate a step as training does, and read it back, in the order of the step."""
    places = {int(example): place for place, example in enumerate(examples)}
    placed = []
    for number, indices in enumerate(micro_batches(data, examples, layout)):
        parts = [data.part(index) for index in indices]
        batch = layout.collate(parts)
        rows, width = batch["input_ids"].shape
        owners = np.searchsorted(data.offsets, indices, side="right") - 1
        for part, owner, segment, (input_ids, labels) in zip(
            parts, owners, batch["segments"], read_back(batch), strict=True
        ):
            row, start = divmod(int(segment[0]), width)
            item = places[int(owner)]
            placed.append(Placed(part.source, part.part, input_ids, labels, item, number, (rows, width), row, start))
    return sorted(placed, key=lambda each: (each.batch_item, each.part))
