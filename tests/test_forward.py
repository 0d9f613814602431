"""The fast path against the model's own loss and gradient on single examples."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch

import finetune
from finetune import InputError
from finetune.model import attention, loss, probes
from finetune.model.forward import Forward
from finetune.model.norms import rms_norms

PACKED = ["llama", "tied", "gpt2", "gemma2", "cohere", "granite", "phi", "mistral", "mixtral", "gpt_oss", "gemma3"]
PADDED = ["bloom", "lfm2", "mamba"]


def probed(model, precision="fp32", **options):
    parts = tiny.sequences([40, 40, 40])
    return probes.probe(model, precision, probes.probe_sequences(parts, 256), **options)


def loss_and_gradients(forward, parts):
    with forward.active():
        total, losses = forward(forward.layout().collate(parts))
        return total.detach() / len(losses), tiny.gradients(forward.model, total / len(losses))


def assert_equals_single_examples(forward, parts):
    expected = tiny.one_by_one(forward.model, parts)
    expected_gradients = tiny.gradients(forward.model, expected)
    actual, actual_gradients = loss_and_gradients(forward, parts)
    torch.testing.assert_close(actual, expected.detach(), rtol=1e-5, atol=0)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("name", PACKED + PADDED)
def test_the_fast_path_has_the_loss_and_gradient_of_single_examples(name, monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 20 * tiny.VOCABULARY)
    monkeypatch.setattr(loss, "LOGITS_PER_CPU_BLOCK", 7 * tiny.VOCABULARY)
    result = probed(tiny.model(name))
    assert result.declined["chunked_head"] is None
    assert (result.declined["flat_rows"] is None) == (name in PACKED), result.declined
    assert_equals_single_examples(result.forward, tiny.sequences([70, 2, 33, 5, 18], seed=1))


@pytest.mark.parametrize("name", PACKED)
def test_shared_prefixes_have_the_loss_and_gradient_of_single_examples(name):
    forward, parts = probed(tiny.model(name), share=True).forward, tiny.related([70, 60, 33, 70, 2, 50, 25, 66], seed=3)
    segments = forward.layout().collate(parts)["segments"]
    assert segments[:, 1].sum() < 0.7 * sum(map(len, parts))
    assert (segments[segments[segments[:, 2] >= 0, 2], 2] >= 0).any()  # a grandparent
    assert_equals_single_examples(forward, parts)


def test_a_model_that_cannot_be_packed_shares_no_prefixes():
    result = probed(tiny.model("lfm2"), share=True)
    assert (result.forward.share, result.declined["shared_prefixes"]) == (
        False,
        "it takes flat rows and the chunked head",
    )


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gemma3"])
def test_the_plain_path_has_the_loss_and_gradient_of_single_examples(name):
    forward = probed(tiny.model(name), plain=True).forward
    assert (forward.kernel, forward.objective) == (None, None)
    assert_equals_single_examples(forward, tiny.sequences([70, 2, 33], seed=2))


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "gemma3"])
def test_the_shortcuts_hold_in_bf16(name):
    result = probed(tiny.model(name), "bf16", share=True)
    shortcuts = ["mixed_precision", "flat_rows", "chunked_head", "shared_prefixes", "lean_norms"]
    assert result.declined == dict.fromkeys(shortcuts)


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt_oss", "mamba"])
@pytest.mark.parametrize("fused", [False, True])
def test_lean_norms_have_the_loss_and_gradient_of_the_models_own(name, fused, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: fused)  # the way that a GPU takes
    model = tiny.model(name)
    own = [each for each in model.modules() if type(each).__name__.endswith("RMSNorm")]
    for each in own:
        each.weight.data += torch.linspace(-0.5, 0.5, len(each.weight))
    assert list(norms := rms_norms(model)) == own
    assert_equals_single_examples(Forward(model, norms=norms), tiny.sequences([30, 9]))


@pytest.mark.parametrize("name", ["gpt2", "cohere"])
def test_a_layer_norm_is_not_taken_for_an_rms_norm(name):
    assert rms_norms(tiny.model(name)) == {}


def test_lean_norms_keep_less_for_the_backward_pass_after_an_evaluation_too():
    forward, kept = probed(tiny.model(), "bf16").forward, [{}, {}]
    for each, sizes in zip((forward, replace(forward, norms={})), kept, strict=True):

        def note(tensor, sizes=sizes):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), each.active():
            each.losses(tiny.sequences([9]))
            each.model.train()
            each(each.layout().collate(tiny.sequences([32] * 30)))
    assert not any("forward" in vars(each) for each in forward.model.modules())
    assert sum(kept[0].values()) < 0.8 * sum(kept[1].values())


def test_a_target_too_unlikely_for_fp32_still_has_its_loss():
    logits, targets = torch.tensor([[0.0, 300.0, -200.0], [5.0, 1.0, 1.0]]), torch.tensor([2, 0])
    head = loss.ChunkedLoss(torch.nn.LeakyReLU(1.0), 3)
    total, losses = head(logits.requires_grad_(), targets)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(losses, expected.detach())
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (total, expected.sum())))


def test_the_fp16_head_has_the_gradient_of_the_full_logits():
    model, parts = tiny.model(), tiny.sequences([30, 12])
    plain = Forward(model, "fp16")
    actual = loss_and_gradients(replace(plain, objective=probes.measure_head(model)), parts)
    torch.testing.assert_close(actual, loss_and_gradients(plain, parts), rtol=1e-2, atol=1e-3)


def test_a_row_with_no_room_left_for_padding_works():
    assert_equals_single_examples(probed(tiny.model()).forward, tiny.sequences([40, 24]))


def test_a_balancing_loss_is_trained_on_but_is_not_in_the_targets_losses():
    model, parts = tiny.model("balanced"), tiny.sequences([40])
    forward = probed(model).forward
    assert_equals_single_examples(forward, parts)
    assert tiny.one_by_one(model, parts) > forward.losses(parts).mean() + 0.4


def test_the_head_never_sees_more_than_a_chunk_or_an_untrained_position(monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 16 * tiny.VOCABULARY)
    model, parts, rows = tiny.model(), tiny.sequences([70, 50]), []
    forward = probed(model).forward
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
    loss_and_gradients(forward, parts)
    assert max(rows) <= 16
    assert sum(rows) == 1 + sum(part.trained.sum() for part in parts)


def test_a_model_that_leaks_between_packed_examples_says_so():
    assert "see each other" in probed(tiny.model("lfm2")).declined["flat_rows"]


def test_attention_that_is_slightly_wrong_is_caught(monkeypatch):
    sdpa = attention._sdpa
    monkeypatch.setattr(attention, "_sdpa", lambda q, *rest: sdpa(q * 1.01, *rest))
    result = probed(tiny.model(), "bf16")
    assert "differ from the plain path" in result.declined["flat_rows"]
    assert result.forward.kernel is None
    assert result.forward.objective is not None


def test_a_mask_of_the_models_own_is_never_ignored():
    def with_a_mask(_, args, kwargs):  # causal here, as a sparse mask is in short sequences
        width = kwargs["hidden_states"].shape[1]
        return args, kwargs | {"attention_mask": torch.ones(1, 1, width, width, dtype=torch.bool).tril()}

    model = tiny.model()
    model.model.layers[0].self_attn.register_forward_pre_hook(with_a_mask, with_kwargs=True)
    assert "mask of its own" in probed(model).declined["flat_rows"]


def test_attention_that_changes_far_into_a_row_is_not_packed():
    model = tiny.model()
    model.config.attn_temperature_tuning = True  # as in Llama 4
    assert "place in the row" in probed(model).declined["flat_rows"]


@pytest.mark.parametrize("plain", [False, True])
def test_a_short_example_keeps_its_rotary_frequencies_beside_a_long_one(plain):
    tiny.data(train=4)
    Path("valid.txt").write_text("Send 3 mugs\nSend 4 cups to Oslo\n" + "Send 5 mugs. " * 12 + "\n")
    together, apart = (
        finetune.run(**tiny.job("longrope", max_steps=1, plain=plain, max_batch_tokens=each, output_dir=str(each)))
        for each in (999, 1)
    )
    assert together.metrics["base_eval_loss"] == pytest.approx(apart.metrics["base_eval_loss"], rel=1e-6)


def test_evaluating_leaves_the_weights_as_they_are():
    model = tiny.model("rwkv")
    before = {name: each.clone() for name, each in model.state_dict().items()}
    Forward(model).losses(tiny.sequences([9]))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_head_with_a_loss_of_its_own_keeps_it():
    model = tiny.model()
    own = model.loss_function
    model.loss_function = lambda logits, **rest: own(logits, **rest) + 0.1 * model.lm_head.weight.square().mean()
    result = probed(model)
    assert "differ from the plain path" in result.declined["chunked_head"]
    assert_equals_single_examples(result.forward, tiny.sequences([30, 9]))


def test_a_shortcut_that_raises_gives_way_with_the_reason(monkeypatch):
    monkeypatch.setattr(attention, "_sdpa", lambda *_: 1 / 0)
    model = tiny.model()
    assert "ZeroDivisionError" in probed(model).declined["flat_rows"]
    assert model.config._attn_implementation == "sdpa"


def test_a_model_that_overflows_fp16_is_trained_in_fp32():
    model = tiny.model()
    model.model.layers[0].mlp.up_proj.weight.data *= 1e6
    result = probed(model, "fp16")
    assert "not finite in fp16" in result.declined["mixed_precision"]
    assert result.forward.precision == "fp32"


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(InputError, match="see the tokens after it"):
        probed(tiny.model("bert"))


def reference_varlen(q, k, v, query_bounds, key_bounds, max_q, max_k, *, scale, window_size):
    """The documented meaning of torch's CUDA kernel: the causal mask is aligned to the last key."""
    assert q.shape[1] == k.shape[1]
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (max_q, max_k, len(q), len(k)) == (
        *(each.diff().max() for each in (query_bounds, key_bounds)),
        query_bounds[-1],
        key_bounds[-1],
    )
    outputs = []
    for a, b, c, d in zip(query_bounds, query_bounds[1:], key_bounds, key_bounds[1:], strict=False):
        back = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        visible = (back >= -window_size[1]) & ((back <= window_size[0]) | (window_size[0] < 0))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]).float() * scale
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype), v[c:d])
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_cuda_kernel_is_called_as_it_is_documented(name, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", reference_varlen)
    monkeypatch.setattr(probes, "_kernels", lambda _: ["varlen", "segments"])
    for share in (False, True):
        forward = probed(tiny.model(name), "bf16", share=share).forward
        assert (forward.kernel, forward.share) == ("varlen", share)


def test_without_the_cuda_kernel_rows_stay_flat(monkeypatch):
    monkeypatch.setattr(probes, "_kernels", lambda _: ["varlen", "segments"])
    assert probed(tiny.model(), "bf16").forward.kernel == "segments"
