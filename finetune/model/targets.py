"""Which layers an adapter goes on."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from finetune.errors import InputError, suggestion
from finetune.model.forward import Model
from finetune.model.load import towers


def _text_modules(model: Model) -> dict[str, nn.Module]:
    outside = tuple(f"{each}." for each in towers(model))
    return {name: module for name, module in model.named_modules() if not f"{name}.".startswith(outside)}


def _family(name: str) -> str:
    """The same part of every layer, or of every expert."""
    return re.sub(r"\.\d+\b", ".*", name)


def check_targets(model: Model, adapter: dict[str, Any]) -> None:
    """PEFT itself objects only when no target at all matches. A model without weights will do."""
    modules = _text_modules(model)
    parameters = [
        f"{name}.{each}" for name, module in modules.items() for each, _ in module.named_parameters("", False)
    ]
    for key, names in (("target_modules", modules), ("modules_to_save", modules), ("target_parameters", parameters)):
        targets = adapter.get(key)
        for target in () if isinstance(targets, str | None) else targets:
            if not any(name == target or name.endswith(f".{target}") for name in names):
                layers = sorted({name.rpartition(".")[2] for name, each in modules.items() if hasattr(each, "weight")})
                raise InputError(
                    f"the adapter's target {target} matches no layer of the text decoder",
                    suggestion(target, layers) or f"choose from {', '.join(layers)}",
                )


def with_targets(model: Model, adapter: dict[str, Any], supported: set[str]) -> dict[str, Any]:
    """The adapter's fields, kept to the text decoder and with `all-linear` spelt out."""
    adapter = dict(adapter)
    if (outside := towers(model)) and "exclude_modules" in supported and not adapter.get("exclude_modules"):
        adapter["exclude_modules"] = rf"({'|'.join(map(re.escape, outside))})(\..*)?"
    if adapter.get("target_modules") == "all-linear":
        modules = _text_modules(model)
        adapter["target_modules"] = _linear_layers(model, modules)
        experts = {
            f"experts.{key}"
            for name, module in modules.items()
            for key, weight in module.named_parameters(recurse=False)
            if name.endswith(".experts") and weight.ndim == 3
        }
        if experts and "target_parameters" in supported and not adapter.get("target_parameters"):
            adapter["target_parameters"] = sorted(experts)
    elif not isinstance(targets := adapter.get("target_modules"), str | None):
        adapter["target_modules"] = list(targets)
    return adapter


def _linear_layers(model: Model, modules: dict[str, nn.Module]) -> list[str]:
    """Those that the model calls. An adapter would do nothing on a layer whose weight is only read."""
    head = model.get_output_embeddings()
    linear = {each: name for name, each in modules.items() if isinstance(each, nn.Linear | Conv1D) and each is not head}
    called: set[str] = set()
    hooks = [each.register_forward_pre_hook(lambda module, _: called.add(_family(linear[module]))) for each in linear]
    with torch.no_grad():
        model(input_ids=torch.ones((1, 2), dtype=torch.long, device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    return [name for name in linear.values() if _family(name) in called]


def require_gradients(model: Model, without_gradient: Iterable[str]) -> None:
    """A short probe reaches only some experts, so a part counts as dead when it is so in every layer."""
    dead = set(without_gradient)
    alive = {_family(name) for name, each in model.named_parameters() if each.requires_grad and name not in dead}
    if names := sorted({_family(name) for name in dead} - alive):
        raise InputError(
            f"the adapter gets no gradient in {', '.join(names[:3])}, so it would learn nothing there",
            "take that layer out of the targets: the model does not call it on text",
        )
