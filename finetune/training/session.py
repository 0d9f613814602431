"""A job with its model loaded, and the choices that were made for this hardware."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import EvalPrediction, PrinterCallback, Trainer, TrainerCallback

from finetune.data.encoded import Encoded
from finetune.model import shards
from finetune.model.forward import Forward, Model
from finetune.results.exam import Exam
from finetune.training import ranks, sharding
from finetune.training.arguments import training_arguments
from finetune.training.batches import Collator, Dealt, EvalBatches, TrainBatches
from finetune.training.job import TrainingJob

T = TypeVar("T")


@dataclass
class Session:
    job: TrainingJob
    exam: Exam
    folder: Path
    forward: Forward
    optim: str
    witnesses: list[Encoded]
    max_batch_tokens: int
    declined: dict[str, str | None]  # by shortcut: None if it is on, else why not
    compile: bool | None = None  # None leaves it to the rehearsal
    accumulation: int = 1
    activation_checkpointing: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)  # the Trainer's log, as it grows

    @property
    def model(self) -> Model:
        return self.forward.model

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def sharded(self) -> bool:
        return shards.is_sharded(self.model)

    def with_the_model(self, action: Callable[..., T], *arguments: Any) -> T:
        """Done once for all processes: by the first, or by all in step if each has only a share of the model."""
        if not self.sharded:
            return ranks.on_main(action, *arguments)
        with ranks.together(in_step=True):
            return shards.agreed(self.model, action(*arguments))

    @property
    def layout(self) -> Dealt:
        return Dealt(**vars(self.forward.layout(self.max_batch_tokens)), processes=ranks.count())

    def can_checkpoint(self) -> bool:
        # Prefix tuning reaches the layers through the cache, which checkpointing turns off.
        return self.model.supports_gradient_checkpointing and self.job.method.name.lstrip("q") != "prefix_tuning"

    def enable_checkpointing(self) -> None:
        model = self.model
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        self.activation_checkpointing = True

    def smaller_budget(self, most_positions: int) -> int | None:
        """Half of the largest micro-batch, but an example is never cut."""
        tried, longest = min(most_positions, self.max_batch_tokens), self.longest
        return max(longest, tried // 2) if tried > longest else None

    @property
    def longest(self) -> int:
        return int(max(self.job.data.train.lengths.max(), self.job.data.valid.lengths.max()))

    def shortcuts(self) -> dict[str, dict[str, Any]]:
        return {key: {"on": not reason, "reason": reason} for key, reason in self.declined.items()}

    def choices(self) -> dict[str, Any]:
        return {
            "precision": self.forward.precision,
            "optim": self.optim,
            "flat": self.layout.flat,
            "share": self.layout.share,
            "processes": ranks.count(),
            "sharded": self.sharded,
            "max_batch_tokens": self.max_batch_tokens,
            "micro_batches_per_step": self.accumulation,
            "activation_checkpointing": self.activation_checkpointing,
        }

    def trainer(self, callbacks: Iterable[TrainerCallback] = (), **arguments: Any) -> Trainer:
        job = self.job
        made = training_arguments(
            job.settings,
            job.plan,
            job.learning_rate,
            self.folder,
            self.device.type,
            optim=self.optim,
            gradient_accumulation_steps=self.accumulation,
            # The forward has its own autocast; of the Trainer's mixed precision it needs only the loss scale.
            fp16=self.forward.precision == "fp16",
            **arguments | (sharding.arguments() if self.sharded else {}),
        )
        with sharding.switched_on(made):
            trainer = Trainer(
                self.model,
                made,
                data_collator=Collator(self.layout),
                train_dataset=TrainBatches(job.data.train, job.plan, self.layout, self.accumulation),
                eval_dataset=EvalBatches(job.data.valid, self.layout),
                compute_metrics=partial(_mean_over_tokens, job.method.writes_text),
                callbacks=list(callbacks),
            )
        trainer.remove_callback(PrinterCallback)
        return trainer


def _mean_over_tokens(is_cross_entropy: bool, sums_and_counts: EvalPrediction) -> dict[str, float]:
    """In place of the Trainer's mean of batch means, which moves with the batching."""
    loss = sums_and_counts.predictions.sum(dtype=np.float64) / sums_and_counts.label_ids.sum()
    return {"loss": float(loss)} | ({"perplexity": float(np.exp(min(loss, 700)))} if is_cross_entropy else {})
