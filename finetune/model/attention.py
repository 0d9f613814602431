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
from finetune.model.products import Block, Products, Scoring, blocks_of

NAME = "finetune_segments"
Kernel = Literal["varlen", "segments"]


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
    def blocks(self) -> list[Block]:
        places = [slice(start, start + length) for start, length, _ in self.table.tolist()]
        return blocks_of([[places[each] for each in path] for path in self.paths], self.device)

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

    def mask(self, queries: int, keys: int, before: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """What to add to the scores, when so many keys come before the first query's own."""
        shape = (queries, keys, before, window, dtype)
        if shape not in self.masks:
            # Finite, since a window can hide every key from a query that is only padding.
            hidden = torch.full((queries, keys), torch.finfo(dtype).min / 2, dtype=dtype, device=self.device)
            mask = hidden.triu(before + 1)
            self.masks[shape] = mask + hidden.tril(before - window) if window else mask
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
    elif needs_scores or (device == "cpu" and dtype != torch.float32):
        scoring = Scoring(scale, segments.mask, window, softcap, dropout)
        heads_first = (each.transpose(0, 1) for each in (q_THD, k_THD, v_THD))
        return Products.apply(*heads_first, s_aux, segments.blocks, scoring).unsqueeze(0), None
    else:
        queries, keys, values = (each.split(segments.sizes) for each in (q_THD, k_THD, v_THD))
        outputs = []
        for path in segments.paths:
            q, k, v = queries[path[-1]], _join(keys, path), _join(values, path)
            reach = window if window and window < len(k) else None
            before = len(k) - len(q)
            mask = segments.mask(len(q), len(k), before, reach, dtype) if before or reach else None
            outputs.append(_sdpa(q, k, v, mask, scale, dropout))
    padding = q_THD.new_zeros(segments.sizes[-1], *outputs[0].shape[1:])
    return torch.cat([*outputs, padding]).unsqueeze(0), None


def _join(pieces: tuple[Tensor, ...], path: list[int]) -> Tensor:
    return pieces[path[0]] if len(path) == 1 else torch.cat([pieces[each] for each in path])


def _per_query_head(kv_THD: Tensor, heads: int) -> Tensor:
    return kv_THD if kv_THD.shape[1] == heads else kv_THD.repeat_interleave(heads // kv_THD.shape[1], dim=1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    # With `enable_gqa`, CUDA's memory-efficient kernel is never chosen, and a CPU's backward pass has a thread for each
    # key head only. So on a CPU each key head is a batch entry, which its query heads see without a copy.
    entries, heads = k.shape[1] if q.is_cpu else 1, q.shape[1]
    k, v = (each if q.is_cpu else _per_query_head(each, heads) for each in (k, v))
    q, k, v = (
        each.unflatten(1, (entries, -1)).permute(1, 2, 0, 3).expand(-1, heads // entries, -1, -1) for each in (q, k, v)
    )
    output = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)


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
