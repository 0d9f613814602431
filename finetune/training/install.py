"""Our forward on the model object itself, in the form that the Trainer calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from finetune.data.encoded import Encoded
from finetune.model import shards
from finetune.model.forward import Forward, base_of
from finetune.training import ranks


@contextmanager
def installed(forward: Forward, idle: list[Encoded], evaluated: list[Tensor] | None = None) -> Iterator[None]:
    """A sharded model runs `idle` in place of an empty micro-batch, as the other processes need its weights.

    `evaluated` gets the losses of the targets of each validation micro-batch.
    """
    model = forward.model
    # DDP joins in a step's all-reduce only once the backward pass has reached a parameter.
    anchor = min((each for each in model.parameters() if each.requires_grad), key=Tensor.numel)

    def for_the_trainer(num_items_in_batch: Tensor | None = None, **batch: Any) -> dict[str, Tensor]:
        count = len(batch["labels"])
        if not count:  # a filler, in a step with fewer micro-batches than the heaviest
            zero = torch.zeros((), device=model.device, requires_grad=True)
            if shards.is_sharded(model):
                zero = 0 * forward(forward.layout().collate(idle))[0]
            elif ranks.count() > 1:
                zero = zero + anchor.flatten()[:0].float().sum()
            return {"loss": zero + 0, "loss_sum": zero.detach().view(1)}
        total, losses = forward(batch)
        if evaluated is not None and not torch.is_grad_enabled():
            evaluated.append(losses)
        divisor = count if num_items_in_batch is None else num_items_in_batch
        return {"loss": total / divisor, "loss_sum": losses.sum().view(1)}

    base = base_of(model)
    base.accepts_loss_kwargs = True  # so that the Trainer counts a step's targets
    model.forward = for_the_trainer
    try:
        with forward.active():
            yield
    finally:
        del base.accepts_loss_kwargs, model.forward
