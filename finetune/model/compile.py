"""torch.compile on the repeated blocks alone: one compilation then serves them all, at every row length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer


def blocks(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]


def _when_training(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluation and generation are too small a part of a run to repay compilations of their own."""
    compiled = torch.compile(eager, dynamic=True)
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)


@contextmanager
def compiled_blocks(model: nn.Module) -> Iterator[None]:
    chosen = [each for each in blocks(model) if "forward" not in vars(each)]
    for each in chosen:
        each.forward = _when_training(each.forward)
    try:
        yield
    finally:
        for each in chosen:
            del each.forward
