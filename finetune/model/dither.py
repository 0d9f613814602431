"""Makes mixed precision follow small updates from the first step.

Weights from a 16-bit checkpoint lie exactly on values that 16 bits can hold. The fp32 copy takes every update, but the
16-bit copy that the model computes with stays put until an update has grown to half the gap to the next value. At
fine-tuning's learning rates that takes many steps, during which the gradient and the eval loss are those of a model
that has not moved. So each fp32 weight starts at a random place among those that round to its 16-bit value. The model
computes the same, and an update of a tenth of the gap now moves a tenth of the weights.
"""

import torch
from torch import nn

from finetune.model.hardware import DTYPES

ROWS_AT_ONCE = 4096


@torch.no_grad()
def dither(model: nn.Module, precision: str) -> None:
    """Vectors are used in fp32, and need nothing. A weight that 16 bits cannot hold stays as it is."""
    dtype = DTYPES[precision]
    # The bits of fp32's mantissa that the working precision drops.
    dropped = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    for number, weight in enumerate(model.parameters()):
        if dropped == 1 or not weight.requires_grad or weight.ndim < 2:
            continue
        generator = torch.Generator(weight.device).manual_seed(number)
        for rows in weight.split(ROWS_AT_ONCE):
            half = dropped // 2
            steps = torch.randint(
                1 - half, half, rows.shape, generator=generator, dtype=torch.int32, device=rows.device
            )
            moved = (rows.view(torch.int32) + steps).view(torch.float32)
            rows.copy_(torch.where((moved.to(dtype).float() == rows) & (rows != 0), moved, rows))
