"""LoRA in one pass over a layer's output.

PEFT casts the input to fp32 and back, and then multiplies, scales and adds in three passes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.model.hardware import working_dtype

NAME = "default"


def plain_lora_layers(model: nn.Module) -> list[Any]:
    """The linear layers with ordinary LoRA on them: no DoRA, no bias."""
    return [
        each
        for each in model.modules()
        if type(each).__module__.startswith("peft.tuners.lora.")
        and type(each).__name__ in ("Linear", "Linear4bit")
        and NAME in each.lora_A  # type: ignore[operator]
        and not each.lora_variant
        and each.lora_B[NAME].bias is None  # type: ignore[index, union-attr]
    ]


def _forward(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x)
    base, dtype = layer.base_layer, working_dtype(x)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    down, up = (each[NAME].weight.to(dtype) for each in (layer.lora_A, layer.lora_B))
    low = F.linear(layer.lora_dropout[NAME](rows), down) * layer.scaling[NAME]
    if type(base) is nn.Linear:
        # The base's product goes on top of the adapter's, so the sum is rounded once. The other way round,
        # 16 bits would swallow the small outputs of a young adapter.
        output = F.linear(low, up, base.bias).addmm_(rows, base.weight.to(dtype).T)
    else:
        output = torch.addmm(base(rows), low, up.T)
    return output.view(*x.shape[:-1], len(up))


@contextmanager
def fused_lora(model: nn.Module) -> Iterator[None]:
    layers = [each for each in plain_lora_layers(model) if "forward" not in vars(each)]
    for each in layers:
        each.forward = MethodType(_forward, each)
    try:
        yield
    finally:
        for each in layers:
            del each.forward
