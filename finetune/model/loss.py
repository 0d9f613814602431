"""Cross-entropy from hidden states, a chunk at a time, so that the full logits never exist.

Each chunk's gradient is taken while its logits are at hand, which saves computing them again. The head is
called as a module, so a bias or an adapter on it needs no code here.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from finetune.model.hardware import working_dtype

LOGITS_PER_CHUNK = {"cpu": 2**27, "mps": 2**26, "cuda": 2**28}
# The softmax makes several passes, which are far quicker over rows that stay in the CPU's cache.
LOGITS_PER_CPU_BLOCK = 2**20


@dataclass(frozen=True)
class ChunkedLoss:
    """The model's logits are `cap * tanh(scale * head(hidden) / cap)`, or just scaled if there is no cap."""

    head: nn.Module
    vocabulary: int
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden_ND: Tensor) -> Tensor:
        logits = self.head(hidden_ND)
        if self.cap:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def __call__(self, hidden_ND: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the losses, to differentiate, and the loss of each target."""
        device = hidden_ND.device.type
        chunks = -(-len(targets_N) * self.vocabulary // LOGITS_PER_CHUNK[device])
        pairs = list(zip(hidden_ND.chunk(chunks), targets_N.chunk(chunks), strict=True))
        if not torch.is_grad_enabled():
            losses = torch.cat([_cross_entropy(self.logits(hidden), targets) for hidden, targets in pairs])
        elif working_dtype(hidden_ND) == torch.float16:
            # An fp16 gradient needs the loss scale, which only arrives with the backward pass.
            losses = torch.cat([checkpoint(self._plain, *pair, use_reentrant=False) for pair in pairs])
        else:
            return self._with_gradients(hidden_ND, pairs)
        return losses.sum(), losses.detach()

    def _plain(self, hidden_ND: Tensor, targets_N: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(hidden_ND).float(), targets_N, reduction="none")

    def _with_gradients(self, hidden_ND: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        weights = [each for each in self.head.parameters() if each.requires_grad]
        losses, hidden_grads = [], []
        weight_grads: list[Tensor] = []
        for hidden, targets in pairs:
            hidden = hidden.detach().requires_grad_()
            logits = self.logits(hidden)
            slopes = logits.detach()
            losses.append(_cross_entropy(slopes, targets, leave_gradient=True))
            hidden_grad, *grads = torch.autograd.grad(logits, [hidden, *weights], slopes, materialize_grads=True)
            hidden_grads.append(hidden_grad)
            weight_grads = [a.add_(b) for a, b in zip(weight_grads, grads, strict=True)] if weight_grads else grads
        each_loss = torch.cat(losses)
        gradients = [torch.cat(hidden_grads), *weight_grads]
        return _KnownGradients.apply(each_loss.sum(), gradients, hidden_ND, *weights), each_loss


def _cross_entropy(logits_NV: Tensor, targets_N: Tensor, leave_gradient: bool = False) -> Tensor:
    """Each row's loss, in fp32. With `leave_gradient`, the logits are overwritten with its gradient."""
    rows = max(1, LOGITS_PER_CPU_BLOCK // logits_NV.shape[1]) if logits_NV.is_cpu else len(logits_NV)
    losses = []
    for logits, targets in zip(logits_NV.split(rows), targets_N.unsqueeze(1).split(rows), strict=True):
        wide = logits.float()
        probabilities = wide.softmax(dim=1)
        # By way of the likeliest token, since a target's own probability may be too small for fp32.
        loss = wide.amax(1, keepdim=True) - wide.gather(1, targets) - probabilities.amax(1, keepdim=True).log()
        losses.append(loss.squeeze(1))
        if leave_gradient:
            logits.copy_(probabilities.scatter_(1, targets, (-loss).expm1()))
    return torch.cat(losses)


class _KnownGradients(torch.autograd.Function):
    """Ties a value to the inputs whose gradients are already known."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, *(each.mul_(upstream) for each in gradients)
