"""torch.compile on the repeated blocks alone: one compilation then serves them all, at every row length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer


def blocks(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]


def when_training(eager: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluation and generation are too small a part of a run to repay compilations of their own."""
    compiled = torch.compile(eager, dynamic=True)
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)
