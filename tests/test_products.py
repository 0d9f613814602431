"""Attention in blocks against the formula, written out for one whole sequence at a time."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.data.collate import Layout, places
from finetune.model import products
from finetune.model.attention import Segments

HEADS, KEY_HEADS, DIM, SCALE = 4, 2, 8, 0.3


def inputs(lengths, seed):
    batch = Layout(flat=True, max_tokens=0, share=True).collate(tiny.related(lengths, seed))
    width, generator = batch["input_ids"].shape[1], torch.Generator().manual_seed(seed)
    shapes = [(HEADS, width, DIM), (KEY_HEADS, width, DIM), (KEY_HEADS, width, DIM + 2), (HEADS,)]
    tensors = [torch.randn(each, generator=generator, requires_grad=True) for each in shapes]
    return batch, Segments(batch["segments"], width, "segments", torch.device("cpu")), tensors


def written_out(q, k, v, sinks, window, softcap):
    k, v = (each.repeat_interleave(HEADS // KEY_HEADS, 0) for each in (k, v))
    scores = q @ k.mT * SCALE
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    back = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    powers = scores.exp() * ((back >= 0) & (back < (window or 10**6)))
    total = powers.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp().view(-1, 1, 1))
    return (powers / total @ v).transpose(0, 1)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.integers(2, 90), min_size=1, max_size=5),
    st.integers(0, 99),
    st.sampled_from([None, 1, 5, 40]),
    st.sampled_from([None, 1.5]),
    st.booleans(),
    st.sampled_from([7, 32, 256]),
    st.sampled_from([0, 32, 768]),
)
def test_blocks_give_the_output_and_gradient_of_whole_sequences(lengths, seed, window, softcap, sunk, size, kept):
    batch, segments, (q, k, v, sinks) = inputs(lengths, seed)
    sinks, wanted = sinks if sunk else None, [q, k, v, sinks][: 3 + sunk]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(products.QUERIES_PER_BLOCK, "cpu", size)
        patch.setattr(products, "KEPT_PER_TOKEN", kept)
        scoring = products.Scoring(SCALE, segments.mask, window, softcap, 0.0)
        output = products.Products.apply(q, k, v, sinks, segments.blocks, scoring)
    spots = [places(batch["segments"], last) for last, _ in batch["sequences"]]
    actual = output[np.concatenate(spots)]
    expected = torch.cat([written_out(q[:, at], k[:, at], v[:, at], sinks, window, softcap) for at in spots])
    upstream = torch.randn(actual.shape, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(each, wanted, upstream) for each in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("kept", [0, 768])
def test_dropout_keeps_the_mean_and_its_gradient_is_of_the_same_mask(kept, monkeypatch):
    monkeypatch.setattr(products, "KEPT_PER_TOKEN", kept)
    _, segments, (q, k, v, _) = inputs([200, 56], seed=1)

    def attend(q, k, v):
        torch.manual_seed(0)
        scoring = products.Scoring(SCALE, segments.mask, None, None, 0.25)
        return products.Products.apply(q, k, v, None, segments.blocks, scoring)

    sums = attend(q, k, torch.ones_like(v))[:200]
    assert sums.mean().item() == pytest.approx(1, abs=0.02)
    assert sums.std() > 0.05
    doubles = [each.double() for each in (q, k, v)]
    assert torch.autograd.gradcheck(attend, doubles, fast_mode=True)


def test_what_is_kept_for_the_gradient_grows_with_the_tokens_and_not_with_their_square():
    def kept_bytes(length):
        sizes = []
        _, segments, (q, k, v, _) = inputs([length], seed=0)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes), lambda _: None):
            products.Products.apply(q, k, v, None, segments.blocks, products.Scoring(1, segments.mask, None, None, 0))
        return sum(sizes)

    inputs_per_token = 4 * (HEADS * DIM + KEY_HEADS * (2 * DIM + 2))
    assert kept_bytes(4096) <= 4096 * (inputs_per_token + 4 * HEADS * products.KEPT_PER_TOKEN)
