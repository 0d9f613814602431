"""Our forward on the model object itself, in the form that the Trainer calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from finetune.model.forward import Forward


@contextmanager
def installed(forward: Forward) -> Iterator[None]:
    model = forward.model

    def for_the_trainer(num_items_in_batch: Tensor | None = None, **batch: Any) -> dict[str, Tensor]:
        count = len(batch["labels"])
        if not count:  # a filler, in a step with fewer micro-batches than the heaviest
            zero = torch.zeros((), device=model.device, requires_grad=True)
            return {"loss": zero.clone(), "loss_sum": zero.detach().view(1)}
        total, losses = forward(batch)
        divisor = count if num_items_in_batch is None else num_items_in_batch
        return {"loss": total / divisor, "loss_sum": losses.sum().view(1)}

    base = model.get_base_model() if hasattr(model, "peft_config") else model
    base.accepts_loss_kwargs = True  # so that the Trainer counts a step's targets
    model.forward = for_the_trainer
    try:
        with forward.active():
            yield
    finally:
        del base.accepts_loss_kwargs, model.forward
