"""What only a GPU can show. Needs no network."""

import pytest
import tiny
import torch
from test_forward import PACKED, assert_equals_single_examples, probed

import finetune

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("name", PACKED)
def test_the_fast_path_has_the_loss_and_gradient_of_single_examples(name):
    forward = probed(tiny.model(name, "cuda")).forward
    assert forward.kernel
    assert_equals_single_examples(forward, tiny.sequences([70, 2, 33, 5, 18]))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3"])
def test_the_variable_length_kernel_is_used_where_the_gpu_has_it(name):
    forward = probed(tiny.model(name, "cuda"), "bf16", share=True).forward
    assert forward.share
    assert forward.kernel == ("varlen" if torch.cuda.get_device_capability() >= (8, 0) else "segments")


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_a_default_run_follows_the_plain_path(method, precision):
    settings = tiny.job(device=None, method=method, max_steps=12, warmup=6)
    fast = finetune.run(**settings | {"precision": precision})
    assert (fast.record["hardware"]["device"], fast.record["choices"]["optim"]) == ("cuda", "adamw_bnb_8bit")
    assert fast.metrics["eval_loss"] < fast.metrics["base_eval_loss"]
    if not fast.metrics["skipped_steps"]:
        assert tiny.history(fast) == pytest.approx(tiny.history(finetune.run(**settings, plain=True)), rel=1e-2)
