"""Weights into memory, in the precision that each of them needs."""

import copy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedModel,
)

from finetune.errors import InputError, first_line
from finetune.model.forward import Model
from finetune.model.origin import Origin, not_causal, untrusted


def _auto_class(origin: Origin) -> Any:
    """A multimodal checkpoint is loaded whole, so that the saved model still has its towers."""
    config = origin.config
    if config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    raise not_causal(origin.base, config)


def _options(origin: Origin) -> dict[str, Any]:
    options = {"config": copy.deepcopy(origin.config), "trust_remote_code": origin.trust_remote_code}
    if getattr(origin.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no softcap, and some releases silently leave it out
    if getattr(origin.config, "rescale_every", 0):
        options["config"].rescale_every = 0  # RWKV would divide its weights to evaluate, and be saved like that
    return options


def skeleton(origin: Origin) -> Model:
    """The model's modules and shapes, with no weights."""
    auto = _auto_class(origin)
    try:
        with torch.device("meta"):
            return auto.from_config(**_options(origin))
    except Exception as error:  # each architecture has its own kinds
        if "trust_remote_code" in str(error):
            raise untrusted(origin.base) from None
        raise InputError(
            f"{origin.base.name} cannot be built from its config: {type(error).__name__}: {first_line(error)}",
            "check its config.json, and install any package that the model needs",
        ) from None


def load_base(origin: Origin, device: torch.device, dtype: torch.dtype, four_bit: bool = False) -> Model:
    options = _options(origin)
    if four_bit and not is_quantised(origin):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    name = origin.base.name
    try:
        model, report = _auto_class(origin).from_pretrained(
            name, revision=origin.base.revision, dtype=dtype, device_map=device, output_loading_info=True, **options
        )
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # each file format and quantiser has its own kinds
        raise InputError(
            f"the weights of {name} cannot be loaded: {first_line(error)}",
            "check that the model's files are all there, whole, and match its config.json",
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} of the model's weights, which would start as noise: {', '.join(missing[:3])}",
            "give --model a causal language model, saved with its head",
        )
    for module in model.modules():
        # On a CPU, bitsandbytes repacks a 4-bit layer at its first evaluation, into a form that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    model.generation_config = origin.generation_config()
    freeze_towers(model)
    return model


def in_fp32(model: Model) -> Model:
    """A 4-bit layer has a precision of its own for its products."""
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    return torch.nn.Module.float(model)  # Transformers' own method refuses a quantised model


def is_quantised(origin: Origin) -> bool:
    return getattr(origin.config, "quantization_config", None) is not None


def towers(model: Model) -> list[str]:
    """The names of a multimodal model's largest parts that hold neither the text decoder nor its head."""
    if model.config.get_text_config() is model.config:
        return []
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    holders = [each for each in model.modules() if isinstance(each, PreTrainedModel) and embeddings in each.modules()]
    text = {*holders[-1].modules(), *head.modules()}
    found: list[str] = []
    for name, module in model.named_modules():
        if text.isdisjoint(module.modules()) and not name.startswith(tuple(f"{each}." for each in found)):
            found.append(name)
    return found


def freeze_towers(model: Model) -> None:
    for name in towers(model):
        model.get_submodule(name).requires_grad_(False)


def grow_vocabulary(model: Model, rows: int) -> None:
    """New rows start at the mean of the old ones. A vocabulary padded beyond the tokenizer's is left alone."""
    if rows > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows)
        model.has_grown = True


def count_parameters(model: Model) -> tuple[int, int]:
    """Those that are trained, and all of them."""
    sizes = [
        (each.quant_state.shape.numel() if hasattr(each, "quant_state") else each.numel(), each.requires_grad)
        for each in model.parameters()
    ]
    return sum(size for size, trained in sizes if trained), sum(size for size, _ in sizes)
