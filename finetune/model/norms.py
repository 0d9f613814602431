"""RMS norms that keep less for the backward pass, when they have fp32 weights.

A model's norm keeps its normalised input in fp32, and in mixed precision each projection after it keeps a bf16 copy: in
all, a fifth of a layer's activations. Each model has its own class for it, so a norm is known by what it computes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.model import shards
from finetune.model.hardware import working_dtype


@dataclass(frozen=True)
class Norm:
    """Stands in for the forward of a module that gives `(offset + weight) * x / sqrt(mean(x²) + eps)`."""

    eps: float
    offset: float

    def __call__(self, module: Any, x: Tensor, *others: Any, **named: Any) -> Tensor:
        if others or named:  # a gate
            return type(module).forward(module, x, *others, **named)
        weight, dtype = module.weight + self.offset, working_dtype(module.weight)
        if x.is_cpu and not torch.compiler.is_compiling():
            return _OnCpu.apply(x, weight, self.eps, dtype)
        return F.rms_norm(x.float(), weight.shape, weight, self.eps).to(dtype)


class _OnCpu(torch.autograd.Function):
    """There, torch's function is spelt out just as the models' are."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        wide = x.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        context.save_for_backward(x, weight, scale)
        return (wide * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = context.saved_tensors
        wide, slope = x.float(), upstream.to(torch.float32, copy=True).mul_(scale)
        products = slope * wide
        along = (products @ weight).unsqueeze(-1).mul_(scale.square()).div_(-len(weight))
        return slope.mul_(weight).addcmul_(wide, along), products.sum_to_size(weight.shape), None, None


@torch.no_grad()
def _recognised(module: Any, eps: float) -> Norm | None:
    # Rows off centre, which a layer norm would shift, and rows so small that eps counts.
    x = 1 + torch.randn(1, 2, len(module.weight), generator=torch.Generator().manual_seed(0))
    x = (x * torch.tensor([[1.0], [eps**0.5]])).to(module.weight.device)
    try:
        expected = module(x)
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments, or other shapes
        return None
    return next((each for each in (Norm(eps, 0), Norm(eps, 1)) if torch.allclose(each(module, x), expected)), None)


def rms_norms(model: nn.Module) -> dict[nn.Module, Norm]:
    """Those with fp32 weights, that Transformers has given no fused kernel. One of each kind is tried."""
    kinds: dict[tuple[type, float], Norm | None] = {}
    found = {}
    for module in model.modules():
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        weights = [(name, each.ndim, each.dtype) for name, each in module.named_parameters()] if eps else []
        if isinstance(eps, float) and weights == [("weight", 1, torch.float32)] and "forward" not in vars(module):
            if (kind := (type(module), eps)) not in kinds:
                with shards.whole_layer(model, module):
                    kinds[kind] = shards.agreed(model, _recognised(module, eps))
            if norm := kinds[kind]:
                found[module] = norm
    return found


def put_in(norms: Mapping[nn.Module, Norm]) -> None:
    """Before each pass: at every switch between training and evaluation, Transformers resets their forwards."""
    for module, norm in norms.items():
        vars(module).setdefault("forward", partial(norm, module))


def take_out(norms: Mapping[nn.Module, Norm]) -> None:
    for module in norms:
        if isinstance(vars(module).get("forward"), partial):
            del module.forward
