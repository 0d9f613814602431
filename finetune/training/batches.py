"""The plan as datasets for the Trainer, in which each item is one micro-batch."""

from dataclasses import dataclass

import numpy as np
from torch.utils.data import Dataset

from finetune.data.collate import Batch, Layout, micro_batches
from finetune.data.encoded import Encoded, EncodedSet
from finetune.data.plan import Plan


def step_totals(data: EncodedSet, plan: Plan, per_part: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
    """A figure of the parts, such as their lengths, combined over each step of the run."""
    per_example = combine.reduceat(per_part, data.offsets[:-1])
    starts = np.arange(0, plan.examples, plan.batch_size)
    epochs = range(-(-plan.steps // plan.steps_per_epoch))
    return np.concatenate([combine.reduceat(per_example[plan.order(each)], starts) for each in epochs])[: plan.steps]


@dataclass(frozen=True)
class Survey:
    """What a layout makes of the whole run."""

    accumulation: int  # the most micro-batches in a step
    positions: np.ndarray  # for each step, those that are computed, padding included
    worst: list[np.ndarray]  # the parts of the largest micro-batch, and of the one whose attention costs most
    most_positions: int  # in one micro-batch


def survey(data: EncodedSet, plan: Plan, layout: Layout) -> Survey:
    most, positions = 0, np.zeros(plan.steps, np.int64)
    largest: tuple[int, int, tuple[int, ...]] = (0, 0, ())
    longest = largest
    for step in range(plan.steps):
        groups = micro_batches(data, plan.examples_of(step + 1), layout)
        most = max(most, len(groups))
        for group in groups:
            size, parts = layout.size(data, group), tuple(group.tolist())
            positions[step] += size.positions
            largest = max(largest, (size.positions, size.attention, parts))
            longest = max(longest, (size.attention, size.positions, parts))
    return Survey(most, positions, [np.array(each) for each in dict.fromkeys((largest[2], longest[2]))], largest[0])


class TrainBatches(Dataset):
    """The Trainer wants the same number of micro-batches in every step, so lighter steps start with empty ones."""

    def __init__(self, data: EncodedSet, plan: Plan, layout: Layout, accumulation: int) -> None:
        self.data, self.plan, self.layout, self.accumulation = data, plan, layout, accumulation
        self.epoch = 0
        self._cut: tuple[int, list[np.ndarray]] = (0, [])

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.plan.steps_per_epoch * self.accumulation

    def __getitem__(self, index: int) -> list[Encoded]:
        in_epoch, slot = divmod(index, self.accumulation)
        step = self.epoch * self.plan.steps_per_epoch + in_epoch + 1
        if self._cut[0] != step:
            self._cut = step, micro_batches(self.data, self.plan.examples_of(step), self.layout)
        groups = self._cut[1]
        slot -= self.accumulation - len(groups)
        return [self.data.part(each) for each in groups[slot]] if slot >= 0 else []


class EvalBatches(Dataset):
    def __init__(self, data: EncodedSet, layout: Layout) -> None:
        self.data, self.groups = data, layout.cut(data, np.arange(len(data.lengths)))

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> list[Encoded]:
        return [self.data.part(each) for each in self.groups[index]]


@dataclass(frozen=True)
class Collator:
    layout: Layout

    def __call__(self, items: list[list[Encoded]]) -> Batch:
        (parts,) = items
        return self.layout.collate(parts)
