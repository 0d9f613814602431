"""The plan as datasets for the Trainer, in which each item is one micro-batch."""

import heapq
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Dataset

from finetune.data.collate import Batch, Layout
from finetune.data.encoded import Encoded, EncodedSet
from finetune.data.plan import Plan


def step_totals(data: EncodedSet, plan: Plan, per_part: np.ndarray) -> np.ndarray:
    """A figure of the parts, such as their lengths, summed over each step of the run."""
    per_example = np.add.reduceat(per_part, data.offsets[:-1])
    starts = np.arange(0, plan.examples, plan.batch_size)
    epochs = range(-(-plan.steps // plan.steps_per_epoch))
    return np.concatenate([np.add.reduceat(per_example[plan.order(each)], starts) for each in epochs])[: plan.steps]


@dataclass(frozen=True)
class Dealt(Layout):
    """A layout over several processes, which get about as many tokens each."""

    processes: int = 1

    def deal(self, data: EncodedSet, parts: np.ndarray) -> list[list[np.ndarray]]:
        """The micro-batches of each process. One may get none."""
        if self.processes == 1:
            return [super().cut(data, parts)]
        lengths, owners = data.lengths[parts].tolist(), np.empty(len(parts), int)
        loads = [(0, rank) for rank in range(self.processes)]
        for index in sorted(range(len(parts)), key=lambda each: -lengths[each]):
            load, rank = loads[0]
            owners[index] = rank
            heapq.heapreplace(loads, (load + lengths[index], rank))
        hands = [parts[owners == rank] for rank in range(self.processes)]
        return [Layout.cut(self, data, hand) if len(hand) else [] for hand in hands]

    def cut(self, data: EncodedSet, parts: np.ndarray) -> list[np.ndarray]:
        return [group for hand in self.deal(data, parts) for group in hand]

    def of_step(self, data: EncodedSet, plan: Plan, step: int) -> list[list[np.ndarray]]:
        return self.deal(data, data.parts_of(plan.examples_of(step)))


def _in_turns(hands: list[list[np.ndarray]], turns: int) -> list[np.ndarray]:
    """Accelerate deals items to the processes in turn, and each needs as many: short hands start with empty ones."""
    filled = [[np.empty(0, int)] * (turns - len(hand)) + hand for hand in hands]
    return [group for turn in zip(*filled, strict=True) for group in turn]


@dataclass(frozen=True)
class Survey:
    """What a layout makes of the whole run."""

    accumulation: int  # the most micro-batches that one process has in a step
    positions: np.ndarray  # for each step, those that its busiest process computes, padding included
    worst: list[np.ndarray]  # the parts of the largest micro-batch, and of any whose attention costs far more
    most_positions: int  # in one micro-batch


def survey(data: EncodedSet, plan: Plan, layout: Dealt) -> Survey:
    most, positions = 0, np.zeros(plan.steps, np.int64)
    largest: tuple[int, int, tuple[int, ...]] = (0, 0, ())
    longest = largest
    for step in range(plan.steps):
        for hand in layout.of_step(data, plan, step + 1):
            sizes = [(layout.size(data, group), tuple(group.tolist())) for group in hand]
            most = max(most, len(hand))
            positions[step] = max(positions[step], sum(size.positions for size, _ in sizes))
            for size, parts in sizes:
                largest = max(largest, (size.positions, size.attention, parts))
                longest = max(longest, (size.attention, size.positions, parts))
    worst = [largest[2], longest[2]] if longest[0] > 2 * largest[1] else [largest[2]]
    return Survey(most, positions, [np.array(each) for each in worst], largest[0])


class TrainBatches(Dataset):
    """The Trainer wants the same number of micro-batches in every step, so lighter steps start with empty ones."""

    def __init__(self, data: EncodedSet, plan: Plan, layout: Dealt, accumulation: int) -> None:
        self.data, self.plan, self.layout, self.accumulation = data, plan, layout, accumulation
        self.epoch = 0
        self._cut: tuple[int, list[np.ndarray]] = (0, [])

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.plan.steps_per_epoch * self.accumulation * self.layout.processes

    def __getitem__(self, index: int) -> list[Encoded]:
        in_epoch, slot = divmod(index, self.accumulation * self.layout.processes)
        step = self.epoch * self.plan.steps_per_epoch + in_epoch + 1
        if self._cut[0] != step:
            self._cut = step, _in_turns(self.layout.of_step(self.data, self.plan, step), self.accumulation)
        return [self.data.part(each) for each in self._cut[1][slot]]


class EvalBatches(Dataset):
    """Empty micro-batches even out the processes, where Accelerate would repeat examples."""

    def __init__(self, data: EncodedSet, layout: Dealt) -> None:
        hands = layout.deal(data, np.arange(len(data.lengths)))
        self.data, self.groups = data, _in_turns(hands, max(map(len, hands)))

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
