"""A model or an adapter as it is saved: what goes beside its weights, and opening it to evaluate or generate."""

import shutil
from dataclasses import asdict
from pathlib import Path

import torch

from finetune import allocator
from finetune.data.format import Format
from finetune.files import write_json
from finetune.model import adapters, latent
from finetune.model.forward import Model
from finetune.model.hardware import DTYPES
from finetune.model.load import load_base
from finetune.model.method import saved_method
from finetune.model.origin import TRAINED_WITH, Location, Origin
from finetune.settings import Settings

# How rows became examples. Other data is read in the same way, unless a flag says otherwise.
INHERITED = ("prompt", "completion", "reasoning", "train_on", "chat", "sample_by", "escapes", "overflow")


def describe(folder: Path, format: Format, settings: Settings, base: Location | None, four_bit: bool = False) -> None:
    """With this, the weights can be used as they were trained wherever their folder goes."""
    inherited = {name: value for name, value in settings.given("result").items() if name in INHERITED}
    facts = {"format": asdict(format), "four_bit": four_bit, "settings": inherited}
    write_json(folder / TRAINED_WITH, facts | ({"base": asdict(base)} if base else {}))


def copy_processors(origin: Origin, folder: Path) -> None:
    if origin.config.get_text_config() is not origin.config:
        for name in ("processor_config.json", "preprocessor_config.json"):
            if found := origin.having(name).file(name):
                shutil.copyfile(found, folder / name)


def open_model(origin: Origin, device: torch.device, precision: str, compact: bool = False) -> Model:
    """As training holds it. With `compact`, weights that were saved in the working precision stay in it."""
    if device.type == "cpu":
        allocator.keep_freed_memory()
    method = saved_method(origin)
    as_saved = compact and origin.config.dtype == DTYPES[precision]
    model = load_base(origin, device, DTYPES[precision] if as_saved else method.base_dtype(precision), method.four_bit)
    if method.adapter and not method.writes_text:
        return latent.add_head(model, method.adapter, origin.base, origin.adapter)
    return (adapters.load_adapter(model, origin.adapter, trainable=False) if origin.adapter else model).eval()
