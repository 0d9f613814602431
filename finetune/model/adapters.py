"""Putting a PEFT adapter on a model, new or saved, and merging it back in."""

from dataclasses import fields
from functools import partial
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftModel, get_peft_model
from peft.utils import load_peft_weights
from torch import nn

from finetune.errors import InputError, first_line
from finetune.model.forward import Model
from finetune.model.load import grow_vocabulary
from finetune.model.origin import Location
from finetune.model.targets import with_targets

NAME = "default"
# A saved adapter_config.json has these from the model that it was made for. PEFT works them out anew.
OF_ITS_BASE = ("auto_mapping", "token_dim", "num_layers", "num_attention_heads", "num_transformer_submodules")


def _name_of(model: Model, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _is_tied(model: Model) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def add_adapter(model: Model, adapter: dict[str, Any], base: Location, steps: int, token_rows: list[int]) -> Model:
    """`token_rows` are trained too, in the embedding and the head."""
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING[adapter["peft_type"]]
    supported = {each.name for each in fields(config_class)}
    if adapter.get("base_model_name_or_path"):
        adapter = {key: value for key, value in adapter.items() if key not in OF_ITS_BASE}
    adapter = with_targets(model, adapter, supported) | {"revision": base.revision}
    adapter |= {"task_type": "CAUSAL_LM", "inference_mode": False, "base_model_name_or_path": base.name}
    if "total_step" in supported:
        adapter |= {"total_step": steps, "rank_pattern": None}  # AdaLoRA saves the ranks that it has pruned to
    if token_rows:
        adapter |= _train_rows(model, adapter, token_rows)
    try:
        model = get_peft_model(model, config_class(**adapter))
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(
            f"PEFT cannot put this adapter on this model: {first_line(error)}",
            "change the adapter's settings; --lora-targets, or target_modules in --peft-config, chooses its layers",
        ) from None
    _hold_in_fp32(model)
    _save_embeddings(model, getattr(model, "has_grown", False))
    return model


def _save_embeddings(model: Model, wanted: bool) -> None:
    """By default PEFT asks the Hub at each save, and misses a grown vocabulary offline or in a multimodal model."""
    model.save_pretrained = partial(model.save_pretrained, save_embedding_layers=wanted)


def _row_layers(model: Model) -> list[str]:
    return [_name_of(model, each) for each in (model.get_input_embeddings(), model.get_output_embeddings())]


def sees_to_rows(model: Model, adapter: dict[str, Any]) -> bool:
    """Whether the user's own settings already say how the embedding or the head is trained."""
    chosen = [*(adapter.get("modules_to_save") or ()), *(adapter.get("target_modules") or ())]
    named = any(f".{name}".endswith(f".{each}") for name in _row_layers(model) for each in chosen)
    return named or bool(adapter.get("trainable_token_indices"))


def _train_rows(model: Model, adapter: dict[str, Any], rows: list[int]) -> dict[str, Any]:
    names = _row_layers(model)
    if adapter["peft_type"] == "LORA":
        return {"trainable_token_indices": dict.fromkeys(names[:1] if _is_tied(model) else names, rows)}
    if "num_virtual_tokens" in adapter:
        raise InputError(
            f"the data has tokens that this model was never trained on, and {adapter['peft_type']} cannot train them",
            "use --method lora, or a model that knows its chat template",
        )
    # Other methods can only train the two layers whole.
    return {"modules_to_save": [*(adapter.get("modules_to_save") or ()), *names]}


def _hold_in_fp32(model: Model) -> None:
    for each in model.parameters():
        if each.requires_grad:
            each.data = each.data.float()


def _saved_rows(model: Model, weights: dict[str, torch.Tensor]) -> int:
    """Of the embedding or the head, if the adapter holds one of them whole."""
    endings = ("weight", "base_layer.weight", "original_module.weight", "token_adapter.base_layer.weight")
    keys = tuple(f".{layer}.{ending}" for layer in _row_layers(model) for ending in endings)
    return max((len(each) for key, each in weights.items() if key.endswith(keys)), default=0)


def load_adapter(model: Model, adapter: Location, trainable: bool) -> Model:
    name, options = adapter.name, {"revision": adapter.revision} if adapter.revision else {}
    try:
        rows = _saved_rows(model, load_peft_weights(name, device="cpu", **options))
        grow_vocabulary(model, rows)
        prompt = "num_virtual_tokens" in adapter.file("adapter_config.json").read_text()  # type: ignore[union-attr]
        model = PeftModel.from_pretrained(model, name, is_trainable=not prompt, **options)
        if prompt:  # PEFT refuses to load these as trainable, though nothing else stands in the way
            model.prompt_encoder.requires_grad_(True)
        _hold_in_fp32(model)
        # Again, now that the layers copied from a 16-bit base can hold the saved values exactly.
        missing = model.load_adapter(name, NAME, is_trainable=not prompt, **options).missing_keys
    except (OSError, ValueError, RuntimeError, TypeError, KeyError) as error:
        raise InputError(
            f"the adapter in {name} cannot be loaded: {first_line(error)}",
            "check that its files are whole, and that its adapter_config.json names the right base model",
        ) from None
    if missing:
        raise InputError(
            f"the adapter in {name} has no weights for {missing[0]}, so it would load as a no-op there",
            "check that its adapter_config.json names the base model that it was trained on",
        )
    _save_embeddings(model, getattr(model, "has_grown", rows > 0 and not model.modules_to_save))
    return model if trainable else model.requires_grad_(False)


def merge(model: Model) -> Model:
    """A plain model with the same outputs. A tied head that was trained apart from the embeddings is untied."""
    config = model.active_peft_config
    try:
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise NotImplementedError("it adds tokens to the input, and changes no weights")
        base = model.get_base_model()
        tied = base.config.tie_word_embeddings
        for layer in base.get_output_embeddings().modules() if tied else ():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
        merged = model.merge_and_unload(safe_merge=True)
    except (NotImplementedError, AttributeError, ValueError) as error:
        raise InputError(
            f"this {config.peft_type.value} adapter cannot be merged into the model: {first_line(error)}",
            "use it as it is: peft.AutoPeftModelForCausalLM.from_pretrained loads its folder",
        ) from None
    if tied:
        embeddings, head = merged.get_input_embeddings(), merged.get_output_embeddings()
        tied = torch.equal(embeddings.weight, head.weight)
        if tied:
            head.weight = embeddings.weight
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = tied
    return merged
