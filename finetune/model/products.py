"""Attention as batched matrix products, a block of queries at a time, with a backward pass of its own.

In 16 bits on a CPU this is up to three times as fast as SDPA. Elsewhere it serves the models that cap their scores or
have sinks, which the fused kernels cannot do. Tensors are (heads, tokens, dim); query heads that share a key head are
stacked into one product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Small blocks skip most of what the causal mask hides, and stay in a CPU's cache. A GPU wants few launches.
QUERIES_PER_BLOCK = {"cpu": 256, "mps": 1024, "cuda": 1024}
# oneDNN builds a plan for each new shape, in about a millisecond and half a megabyte, so blocks are padded to few.
QUERY_MULTIPLE, KEY_MULTIPLE = 16, 32
# Weights beyond so many for each token and head are computed again for the gradient, so memory is linear in the tokens.
KEPT_PER_TOKEN = 384


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: list[slice]  # they end with the queries' own

    @property
    def size(self) -> int:
        return self.queries.stop - self.queries.start

    @property
    def before(self) -> int:
        return sum(each.stop - each.start for each in self.keys) - self.size

    def of_queries(self, whole: Tensor, key_heads: int) -> Tensor:
        return _padded([whole[:, self.queries]], QUERY_MULTIPLE).view(key_heads, -1, whole.shape[2])

    def of_keys(self, whole: Tensor) -> Tensor:
        return _padded([whole[:, each] for each in self.keys], KEY_MULTIPLE)

    def put(self, whole: Tensor, stacked: Tensor) -> None:
        whole[:, self.queries] = stacked.view(len(whole), -1, whole.shape[2])[:, : self.size]

    def add(self, whole: Tensor, joined: Tensor) -> None:
        start = 0
        for each in self.keys:
            whole[:, each].add_(joined[:, start : (start := start + each.stop - each.start)])


def _padded(pieces: list[Tensor], multiple: int) -> Tensor:
    """With zeros: the mask hides such keys from the real queries, and such queries have no gradient."""
    (heads, _, dim), tokens = pieces[0].shape, sum(each.shape[1] for each in pieces)
    return torch.cat([*pieces, pieces[0].new_zeros(heads, -tokens % multiple, dim)], 1)


def blocks_of(paths: list[list[slice]], device: torch.device) -> list[Block]:
    """A path is the places of a segment's ancestors, and then its own."""
    size, blocks = QUERIES_PER_BLOCK[device.type], []
    for *ancestors, own in paths:
        for start in range(own.start, own.stop, size):
            stop = min(start + size, own.stop)
            blocks.append(Block(slice(start, stop), [*ancestors, slice(own.start, stop)]))
    return blocks


@dataclass(frozen=True)
class Scoring:
    scale: float
    mask: Callable[..., Tensor]  # Segments.mask
    window: int | None
    softcap: float | None
    dropout: float

    def weights(self, block: Block, q: Tensor, k: Tensor, sinks: Tensor | None, heads: int) -> tuple[Tensor, Any, Any]:
        """Also the scores under the cap, from -1 to 1, and the weight of the sinks, if the model has those."""
        scores, keys = torch.bmm(q, k.mT), k.shape[1]
        capped = scores.div_(self.softcap).tanh_() if self.softcap else None
        by_head = (scores * self.softcap if self.softcap else scores).view(heads, -1, keys)
        queries = by_head.shape[1]
        reach = self.window if self.window and self.window < keys else None
        seen = 0 if reach else block.before - block.before % KEY_MULTIPLE  # by every query
        by_head[..., seen:].add_(self.mask(queries, keys - seen, block.before - seen, reach, q.dtype))
        if sinks is None:
            return torch.softmax(by_head, -1, out=by_head).view_as(scores), capped, None
        both = torch.cat([by_head, sinks.to(q.dtype).view(heads, 1, 1).expand(-1, queries, 1)], -1).softmax(-1, q.dtype)
        return both[..., :-1].reshape_as(scores), capped, both[..., -1]

    def survivors(self, weights: Tensor) -> Tensor | None:
        """A CPU draws random numbers one by one, so each is made to serve four weights."""
        if not self.dropout:
            return None
        bits = torch.empty(weights.numel() // 4, dtype=torch.int64, device=weights.device).random_(-(2**63), None)
        return (bits.view(torch.int16) >= int((self.dropout - 0.5) * 2**16)).view(torch.uint8).view_as(weights)

    def dropped(self, weights: Tensor, survivors: Tensor | None) -> Tensor:
        return weights if survivors is None else survivors.to(weights.dtype).mul_(weights).div_(1 - self.dropout)


class Products(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, blocks: list[Block], scoring: Scoring
    ) -> Tensor:
        """Gives (tokens, heads, dim)."""
        q, output, kept = q * scoring.scale, q.new_zeros(q.shape[1], len(q), v.shape[2]), []
        room = KEPT_PER_TOKEN * len(q) * len(output) if any(context.needs_input_grad) else 0
        for block in blocks:
            keys, values = block.of_keys(k), block.of_keys(v)
            weights, *rest = scoring.weights(block, block.of_queries(q, len(k)), keys, sinks, len(q))
            survivors = scoring.survivors(weights)
            block.put(output.transpose(0, 1), torch.bmm(scoring.dropped(weights, survivors), values))
            room -= weights.numel()
            kept += [survivors, *((weights, *rest) if room >= 0 else (None, None, None))]
        context.save_for_backward(q, k, v, sinks, *kept)
        context.blocks, context.scoring = blocks, scoring
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, *kept = context.saved_tensors
        scoring, upstream = context.scoring, upstream.transpose(0, 1)
        of_q, of_k, of_v = torch.zeros_like(q), *(torch.zeros_like(each, dtype=torch.float32) for each in (k, v))
        of_sinks = None if sinks is None else torch.zeros_like(sinks)
        for number, block in enumerate(context.blocks):
            keys, values = block.of_keys(k), block.of_keys(v)
            queries, slopes = block.of_queries(q, len(k)), block.of_queries(upstream, len(k))
            survivors, weights, capped, sunk = kept[4 * number : 4 * number + 4]
            if weights is None:
                weights, capped, sunk = scoring.weights(block, queries, keys, sinks, len(q))
            of_weights = scoring.dropped(torch.bmm(slopes, values.mT), survivors)
            of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            if of_sinks is not None:
                of_sinks -= ((of_weights.float() * weights).sum(-1).view_as(sunk) * sunk).sum(-1)
            if capped is not None:
                of_scores *= 1 - capped.float().square()
            block.put(of_q, torch.bmm(of_scores, keys))
            block.add(of_k, torch.bmm(of_scores.mT, queries))
            block.add(of_v, torch.bmm(scoring.dropped(weights, survivors).mT, slopes))
        return of_q.mul_(scoring.scale), of_k, of_v, of_sinks, None, None
