"""Which examples form each optimizer step, and at what learning rate. No hardware enters here."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from finetune.settings import Settings

DEFAULT_EPOCHS = 3
LONG_RUN_STEPS = 1000


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, examples: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState([seed, epoch]).permutation(examples)


@dataclass(frozen=True)
class Plan:
    """Steps count from 1 and epochs from 0. The last step of an epoch may have fewer examples."""

    examples: int
    batch_size: int
    seed: int
    steps: int
    warmup_steps: int
    eval_every: int | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch

    def order(self, epoch: int) -> np.ndarray:
        return _order(self.seed, epoch, self.examples)

    def examples_of(self, step: int) -> np.ndarray:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        return self.order(epoch)[index * self.batch_size : (index + 1) * self.batch_size]

    def eval_steps(self) -> list[int]:
        """The steps after which the model is evaluated and saved."""
        intervals = [self.eval_every or self.steps_per_epoch]
        if not self.eval_every and self.steps > LONG_RUN_STEPS and self.epochs < 10:
            intervals.append(self.steps // 10)
        return sorted({self.steps}.union(*(range(each, self.steps, each) for each in intervals)))


def make_plan(settings: Settings, examples: int) -> Plan:
    per_epoch = math.ceil(examples / settings.batch_size)
    steps = settings.max_steps or _ceil((settings.epochs or DEFAULT_EPOCHS) * per_epoch)
    warmup = int(settings.warmup) if settings.warmup >= 1 else _ceil(settings.warmup * steps)
    # Warm-up starts from a rate of 0, so a run that is all warm-up would learn little or nothing.
    return Plan(examples, settings.batch_size, settings.seed, steps, min(warmup, steps // 2), settings.eval_steps)


def _ceil(value: float) -> int:
    return math.ceil(round(value, 9))  # 0.07 * 100 is a little more than 7
