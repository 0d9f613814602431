"""LoRA in one pass over a layer's output.

PEFT casts the input to fp32 and back, and then multiplies, scales and adds in three passes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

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
        and type(each.base_layer).__name__ in ("Linear", "Conv1D", "Linear4bit")
        and not each.lora_variant
        and each.lora_B[NAME].bias is None  # type: ignore[index, union-attr]
    ]


def fused_forward(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x)
    base, dtype = layer.base_layer, working_dtype(x)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    down, up = (each[NAME].weight.to(dtype) for each in (layer.lora_A, layer.lora_B))
    low = F.linear(layer.lora_dropout[NAME](rows), down) * layer.scaling[NAME]
    # The base's product goes on top of the adapter's, so the sum is rounded once. The other way round,
    # 16 bits would swallow the small outputs of a young adapter.
    output = F.linear(low, up, base.bias)
    if hasattr(base.weight, "quant_state"):
        output = _AddQuantised.apply(output, rows, base.weight.data, base.weight.quant_state)
    else:
        output.addmm_(rows, base.weight.to(dtype) if isinstance(base, Conv1D) else base.weight.to(dtype).T)
    return output.view(*x.shape[:-1], len(up))


def _unpacked(packed: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(packed, state).to(dtype)


class _AddQuantised(torch.autograd.Function):
    """Adds a 4-bit layer's product in place. Its weights are unpacked again for the gradient, and never kept."""

    @staticmethod
    def forward(context: Any, output: Tensor, rows: Tensor, packed: Tensor, state: Any) -> Tensor:
        context.packed, context.state = packed, state
        context.mark_dirty(output)
        return output.addmm_(rows, _unpacked(packed, state, rows.dtype).T)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, upstream @ _unpacked(context.packed, context.state, upstream.dtype), None, None


def fusing_error(layer: Any) -> float:
    """How far the fused output and gradients are from PEFT's, as a share of them."""
    generator, weights = torch.Generator().manual_seed(0), [each[NAME].weight for each in (layer.lora_A, layer.lora_B)]
    x, upstream = (torch.randn(8, size, generator=generator) for size in (layer.in_features, layer.out_features))
    x = x.to(weights[0].device)
    x = x.to(working_dtype(x)).requires_grad_()
    results = []
    for forward in (fused_forward, type(layer).forward):
        output = forward(layer.eval(), x)
        wanted = [x, *(each for each in weights if each.requires_grad)]
        results.append([output.detach(), *torch.autograd.grad(output, wanted, upstream.to(output))])
    errors = [(a - b).float().norm() / b.float().norm().clamp(min=1e-30) for a, b in zip(*results, strict=True)]
    return float(torch.stack(errors).max())
