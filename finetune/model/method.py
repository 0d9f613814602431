"""What is trained: every weight, or an adapter. Settled from the settings and the configs alone."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from finetune.errors import InputError, first_line, suggestion
from finetune.files import read_json
from finetune.model.hardware import DTYPES
from finetune.model.load import is_quantised
from finetune.model.origin import ADAPTER_CONFIG, Origin
from finetune.settings import Settings, flag

LORA_DEFAULTS = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}
LORA_FLAGS = {
    "r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_targets",
}
UNREPEATABLE_STARTS = ("pissa_niter", "corda", "loftq", "eva", "lora_ga")


@dataclass(frozen=True)
class Method:
    adapter: dict[str, Any] | None = None  # the fields of a PEFT config, or of a latent head's
    four_bit: bool = False
    continues: bool = False  # the adapter that --model names is trained further

    @property
    def name(self) -> str:
        if self.adapter is None:
            return "full"
        if not self.writes_text:
            return self.adapter["objective"]
        kind = self.adapter["peft_type"].lower()
        return f"q{kind}" if self.four_bit else kind

    @property
    def writes_text(self) -> bool:
        """Whether tokens are what is trained, so that there are answers and a perplexity."""
        return "objective" not in (self.adapter or {})

    @property
    def virtual_tokens(self) -> int:
        return (self.adapter or {}).get("num_virtual_tokens") or 0

    @property
    def default_learning_rate(self) -> float:
        return 5e-5 if self.adapter is None else 2e-4

    def base_dtype(self, precision: str) -> torch.dtype:
        """Trained weights stay in fp32: in 16 bits, a small update would be rounded away."""
        return torch.float32 if self.adapter is None else DTYPES[precision]


def saved_method(origin: Origin) -> Method:
    """The method of what --model names, as it was saved."""
    if not origin.adapter:
        return Method()
    path = origin.adapter.file(ADAPTER_CONFIG)
    assert path
    return Method(read_json(path), origin.trained_with().get("four_bit", False), continues=True)


def choose_method(settings: Settings, origin: Origin) -> Method:
    lora = {key: value for key, name in LORA_FLAGS.items() if (value := getattr(settings, name)) is not None}
    shaping = [flag(LORA_FLAGS[key]) for key in lora] + ["--peft-config"] * bool(settings.peft_config)
    four_bit = settings.method == "qlora"
    if settings.objective == "latent" or not saved_method(origin).writes_text:
        return _latent(settings, origin, shaping)
    if settings.latent_mse is not None:
        raise InputError("--latent-mse has no effect without --objective latent", "add that, or leave it out")
    if origin.adapter and settings.method != "full":
        if shaping:
            raise InputError(
                f"{shaping[0]} has no effect: training continues the adapter in {settings.model}",
                "leave it out; or merge that adapter with `finetune export`, and train a new one on the result",
            )
        saved = saved_method(origin)
        return Method(saved.adapter, four_bit if settings.method else saved.four_bit, continues=True)
    if settings.peft_config and settings.method != "full":
        if lora:
            raise InputError(f"{shaping[0]} has no effect beside --peft-config", "put the value in that file")
        return Method(_read_peft_config(Path(settings.peft_config)), four_bit)
    if settings.method in ("lora", "qlora"):
        return Method({"peft_type": "LORA", **LORA_DEFAULTS, **lora}, four_bit)
    if shaping:
        raise InputError(
            f"{shaping[0]} has no effect when all weights are trained", "use --method lora, or leave it out"
        )
    if is_quantised(origin):
        raise InputError(
            f"{origin.base.name} is quantised, so its own weights cannot be trained",
            "use --method lora, or the unquantised model",
        )
    return Method()


def _latent(settings: Settings, origin: Origin, shaping: list[str]) -> Method:
    saved = saved_method(origin)
    others = [flag(name) for name in ("method", "metric", "max_new_tokens") if getattr(settings, name)]
    if void := [*others, *shaping, *["--objective tokens"] * (settings.objective == "tokens")]:
        raise InputError(
            f"{void[0]} does not go with the latent objective, whose head writes no text and leaves the model frozen",
            "leave it out; or train the language model itself, as --model and without --objective latent",
        )
    if origin.adapter and saved.writes_text or is_quantised(origin):
        raise InputError(
            f"a latent head needs a plain model under it, and {settings.model} is an adapter or is quantised",
            "give the unquantised model, or what `finetune export` makes of the adapter",
        )
    config = saved.adapter or {"objective": "latent", "mse_weight": 0.0}
    given = {} if settings.latent_mse is None else {"mse_weight": settings.latent_mse}
    return Method(config | given, continues=saved.continues)


def _read_peft_config(path: Path) -> dict[str, Any]:
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    try:
        config = read_json(path / ADAPTER_CONFIG if path.is_dir() else path)
    except (OSError, ValueError) as error:
        raise InputError(f"--peft-config {path} cannot be read: {first_line(error)}", "give a JSON file") from None
    classes = {each.value: cls for each, cls in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    kind = str(config.get("peft_type")).upper() if isinstance(config, dict) else ""
    if kind not in classes:
        raise InputError(
            f'{path} names no PEFT method in "peft_type"',
            suggestion(kind, classes) or f"use one of {', '.join(classes)}",
        )
    known = [each.name for each in fields(classes[kind])]
    for key in config.keys() - known:
        raise InputError(f"{path}: {kind} has no setting {key}", suggestion(key, known) or "remove it")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(f"{path} is for the task {config['task_type']}", 'set "task_type" to "CAUSAL_LM"')
    if str(start := config.get("init_lora_weights")).startswith(UNREPEATABLE_STARTS):
        raise InputError(
            f'{path}: "init_lora_weights": "{start}" needs a calibration pass, or changes the base model in a way '
            "that loading the adapter does not repeat",
            'use true, "gaussian", "orthogonal", "pissa" or "olora"',
        )
    return {**config, "peft_type": kind}
