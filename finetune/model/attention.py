"""Attention over a flat row: a segment attends to its ancestors, and causally to itself.

Each segment is computed apart, so the cost follows the examples' own lengths and not the row's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from finetune.model.hardware import working_dtype

NAME = "finetune_segments"
Kernel = Literal["varlen", "segments"]

# On a CPU in bf16, plain products beat SDPA up to about this many keys; beyond it they cost too much memory.
MOST_KEYS_FOR_PRODUCTS = 768


@dataclass
class Segments:
    """A batch's (start, length, parent) table, and what every layer derives from it."""

    table: np.ndarray
    width: int
    kernel: Kernel
    device: torch.device
    masks: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> list[int]:
        """The segments' lengths, and then the padding's."""
        lengths = self.table[:, 1].tolist()
        return [*lengths, self.width - sum(lengths)]

    @cached_property
    def paths(self) -> list[list[int]]:
        """Each segment's ancestors from the root down, and then itself."""
        paths: list[list[int]] = []
        for index, parent in enumerate(self.table[:, 2].tolist()):
            paths.append([*paths[parent], index] if parent >= 0 else [index])
        return paths

    @cached_property
    def varlen(self) -> tuple[Tensor | None, Tensor, Tensor, int, int]:
        """Where to gather keys from (None: in place), the bounds of queries and of keys, and the longest of each."""
        spans = [np.arange(start, start + length) for start, length, _ in self.table]
        keys = [np.concatenate([spans[each] for each in path]) for path in self.paths]
        query_sizes, key_sizes = self.sizes[:-1], [len(each) for each in keys]
        gather = torch.from_numpy(np.concatenate(keys)).to(self.device) if key_sizes != query_sizes else None
        bounds = torch.tensor(np.cumsum([[0, *query_sizes], [0, *key_sizes]], axis=1), dtype=torch.int32)
        query_bounds, key_bounds = (each.to(self.device) for each in bounds)
        return gather, query_bounds, key_bounds, max(query_sizes), max(key_sizes)

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """What to add to the scores when the queries are the last of the keys."""
        shape = (queries, keys, window, dtype)
        if shape not in self.masks:
            hidden = torch.full((queries, keys), -torch.inf, dtype=dtype, device=self.device)
            mask = hidden.triu(keys - queries + 1)
            self.masks[shape] = mask + hidden.tril(keys - queries - window) if window else mask
        return self.masks[shape]


@torch.compiler.disable
def segment_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, dim) and gives (1, tokens, heads, dim), as Transformers' own functions do."""
    if attention_mask is not None and attention_mask.numel():
        # It may be causal in a probe's short sequences, and sparse in long ones.
        raise NotImplementedError("the model makes an attention mask of its own")
    device, dtype = query.device.type, working_dtype(value)
    q_THD, k_THD, v_THD = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = None if attention_mask is None else attention_mask.shape[-1]
    needs_scores = bool(softcap) or s_aux is not None

    if segments.kernel == "varlen" and dtype != torch.float32 and not needs_scores and not dropout:
        outputs = [_varlen(q_THD, k_THD, v_THD, segments, scale, window)]
    else:
        queries, keys, values = (each.split(segments.sizes) for each in (q_THD, k_THD, v_THD))
        outputs = []
        for path in segments.paths:
            q, k, v = queries[path[-1]], _join(keys, path), _join(values, path)
            reach = window if window and window < len(k) else None
            if needs_scores or (device == "cpu" and dtype != torch.float32 and len(k) <= MOST_KEYS_FOR_PRODUCTS):
                mask = segments.mask(len(q), len(k), reach, dtype)
                outputs.append(_products(q, k, v, mask, scale, dropout, softcap, s_aux))
            else:
                square = len(q) == len(k) and not reach
                outputs.append(
                    _sdpa(q, k, v, None if square else segments.mask(len(q), len(k), reach, dtype), scale, dropout)
                )
    padding = q_THD.new_zeros(segments.sizes[-1], *outputs[0].shape[1:])
    return torch.cat([*outputs, padding]).unsqueeze(0), None


def _join(pieces: tuple[Tensor, ...], path: list[int]) -> Tensor:
    return pieces[path[0]] if len(path) == 1 else torch.cat([pieces[each] for each in path])


def _per_query_head(kv_THD: Tensor, heads: int) -> Tensor:
    return kv_THD if kv_THD.shape[1] == heads else kv_THD.repeat_interleave(heads // kv_THD.shape[1], dim=1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    # Heads are repeated by hand: with `enable_gqa`, CUDA's memory-efficient kernel is never chosen.
    q, k, v = (_per_query_head(each, q.shape[1]).transpose(0, 1).unsqueeze(0) for each in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale)
    return output.squeeze(0).transpose(0, 1)


def _products(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Query heads that share a key head are stacked into one product."""
    (queries, heads, dim), (keys, key_heads, _) = q.shape, k.shape
    stacked = q.transpose(0, 1).reshape(key_heads, -1, dim)
    scores = torch.bmm(stacked, k.permute(1, 2, 0)).view(heads, queries, keys)
    if softcap:
        scores, scale = torch.tanh(scores * (scale / softcap)), softcap
    scores = torch.add(mask, scores, alpha=scale)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(heads, 1, 1).expand(-1, queries, 1)], dim=-1)
    weights = scores.softmax(dim=-1) if sinks is None else scores.softmax(dim=-1)[..., :-1]
    weights = F.dropout(weights.to(v.dtype), dropout).reshape(key_heads, -1, keys)
    return torch.bmm(weights, v.transpose(0, 1)).view(heads, queries, -1).transpose(0, 1)


def _varlen(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, window: int | None) -> Tensor:
    """All segments in one CUDA kernel."""
    from torch.nn.attention.varlen import varlen_attn

    gather, *bounds = segments.varlen
    used = segments.width - segments.sizes[-1]
    k, v = (_per_query_head(each[:used] if gather is None else each[gather], q.shape[1]) for each in (k, v))
    output = varlen_attn(q[:used], k, v, *bounds, scale=scale, window_size=(window - 1 if window else -1, 0))  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


def _window_as_mask(*, local_size: int | None = None, **_: Any) -> Tensor | None:
    """Stands in for the dense mask: an empty tensor as wide as the layer's sliding window.

    Not every model tells its attention function the window, but each one tells the maker of its masks.
    """
    return torch.empty(1, 1, 0, local_size) if local_size else None


AttentionInterface.register(NAME, segment_attention)
AttentionMaskInterface.register(NAME, _window_as_mask)


@contextmanager
def using_attention(model: nn.Module, name: str) -> Iterator[None]:
    """Switch the text decoder's attention function for a while."""
    config = model.config.get_text_config()  # type: ignore[operator, union-attr]
    before = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before
