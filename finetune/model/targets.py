"""Which layers an adapter goes on."""

import json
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
        if isinstance(targets, str | None) or _is_all_linear(targets):
            continue
        if not isinstance(targets, list | tuple) or not all(isinstance(each, str) for each in targets):
            raise InputError(f"the adapter's {key} cannot be {targets!r}", 'give a list of names: ["q_proj", "v_proj"]')
        for target in targets:
            if not any(name == target or name.endswith(f".{target}") for name in names):
                layers = sorted({name.rpartition(".")[2] for name, each in modules.items() if hasattr(each, "weight")})
                fix = suggestion(target, layers) or f"choose from {', '.join(layers)}"
                if experts := _fused_experts(modules):
                    fix += (
                        f"\n  the experts are not layers: the default targets reach them, as does "
                        f'"target_parameters": {json.dumps(experts)} in --peft-config'
                    )
                raise InputError(f"the adapter's target {target} matches no layer of the text decoder", fix)


def _is_all_linear(targets: Any) -> bool:
    return targets in ("all-linear", ["all-linear"], ("all-linear",))


def _fused_experts(modules: dict[str, nn.Module]) -> list[str]:
    return sorted(
        {
            f"experts.{key}"
            for name, module in modules.items()
            for key, weight in module.named_parameters(recurse=False)
            if name.endswith(".experts") and weight.ndim == 3
        }
    )


def with_targets(model: Model, adapter: dict[str, Any], supported: set[str]) -> dict[str, Any]:
    """The adapter's fields, kept to the text decoder and with `all-linear` spelt out."""
    adapter = dict(adapter)
    if (outside := towers(model)) and "exclude_modules" in supported and not adapter.get("exclude_modules"):
        adapter["exclude_modules"] = rf"({'|'.join(map(re.escape, outside))})(\..*)?"
    if _is_all_linear(adapter.get("target_modules")):
        modules = _text_modules(model)
        adapter["target_modules"] = _linear_layers(model, modules)
        experts = _fused_experts(modules)
        if experts and "target_parameters" in supported and not adapter.get("target_parameters"):
            if adapter.get("lora_dropout") or adapter.get("use_dora"):
                layers = dict.fromkeys(each.rpartition(".")[2] for each in adapter["target_modules"])
                attention = [each for each in layers if each not in ("gate_proj", "up_proj", "down_proj")]
                raise InputError(
                    "PEFT has neither dropout nor DoRA for the fused experts of this model",
                    f"do without that, or leave the experts frozen with the targets {' '.join(attention)}",
                )
            adapter["target_parameters"] = experts
    elif not isinstance(targets := adapter.get("target_modules"), str | None):
        adapter["target_modules"] = list(targets)
    return adapter


def _linear_layers(model: Model, modules: dict[str, nn.Module]) -> list[str]:
    """Those that the model calls for a tensor. An adapter would do nothing on a layer whose weight is only read,
    and cannot add to what a router gives."""
    head = model.get_output_embeddings()
    linear = {each: name for name, each in modules.items() if isinstance(each, nn.Linear | Conv1D) and each is not head}
    # Mamba's fused kernel reads this weight, but only in training, so the call below would not show it.
    mixers = [each for each in modules.values() if hasattr(each, "conv1d") and hasattr(each, "D")]
    for each in mixers:
        linear.pop(getattr(each, "out_proj", head), None)
    called: set[str] = set()

    def note(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            called.add(_family(linear[module]))

    hooks = [each.register_forward_hook(note) for each in linear]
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
