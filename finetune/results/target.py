"""What a command was pointed at: a model, with all that is known of how it was trained."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from finetune.data.example import Example
from finetune.data.format import Format
from finetune.data.tokenize import choose_format
from finetune.data.tokenizer import load_tokenizer
from finetune.errors import Failure, InputError
from finetune.model import hardware
from finetune.model.method import saved_method
from finetune.model.origin import Location, Origin, choose_max_length, find_model
from finetune.model.saved import INHERITED
from finetune.options import TargetOptions
from finetune.results.record import NAME, Run
from finetune.settings import Settings, flag

# Saved with trained weights, in the tokenizer and the format.
SETTLED = ("tokenizer", "eos_token", "chat", "chat_template", "template_arg")


@dataclass(frozen=True)
class Target:
    origin: Origin
    tokenizer: PreTrainedTokenizerBase
    run: Run | None  # the run whose final/ or checkpoint this is
    given: dict[str, Any]  # the command's flags that `run` has too
    settings: Settings  # those, over the ones that the model was trained with
    device: torch.device
    precision: str

    @property
    def context(self) -> int | None:
        return self.origin.context(saved_method(self.origin).virtual_tokens)

    @property
    def writes_text(self) -> bool:
        return saved_method(self.origin).writes_text

    def require_text(self, what: str) -> None:
        if not self.writes_text:
            raise InputError(
                f"{what} needs a model that writes text, and {self.settings.model} is a latent head on a frozen one",
                f"`finetune eval` gives the head's loss; the language model under it is {self.origin.base.name}",
            )

    def format(self, examples: Iterable[Example]) -> Format:
        """The trained format. A model from elsewhere gets the one that a run on these examples would choose."""
        settings, saved = self.settings, self.origin.trained_with().get("format")
        length = choose_max_length(settings.max_length, self.context)
        if not saved:
            return choose_format(self.tokenizer, settings, length, self.origin.stop_ids(), examples)
        format = Format(**saved)
        if settings.system and format.kind != "chat":
            raise InputError("--system has no effect: this model was not trained in a chat template", "leave it out")
        return replace(
            format,
            max_length=length if settings.max_length else format.max_length,
            system=settings.system or format.system,
        )

    def untuned(self) -> Location | None:
        """The model that training started from, if that is known."""
        if self.origin.adapter:
            return self.origin.base
        saved = self.origin.trained_with().get("base")
        return Location(saved["name"], saved["revision"]) if saved else None


def find_target(options: TargetOptions) -> Target:
    """Loads no weights."""
    shared = {each.name for each in fields(Settings)} & {each.name for each in fields(options) if each.kw_only}
    given = {name: value for name in shared if (value := getattr(options, name)) not in (None, {})}
    settings = Settings(model=options.target, **given)
    device = hardware.choose_device(settings.device)
    origin = find_model(settings)
    folder = Path(origin.given.name)
    trained = origin.trained_with()
    is_ours = folder.name == "final" or folder.name.startswith("checkpoint-")
    run = Run.open(folder.parent) if trained and is_ours and (folder.parent / NAME).is_file() else None
    if trained and (void := [flag(name) for name in SETTLED if name in given]):
        raise InputError(f"{void[0]} cannot change the format that {options.target} was trained in", "leave it out")

    inherited = trained.get("settings", {})
    settings = replace(settings, **{name: inherited[name] for name in inherited.keys() & INHERITED - given.keys()})
    location = origin.having("tokenizer_config.json")
    if settings.tokenizer:
        location = Location(str(Path(settings.tokenizer).expanduser()))
    tokenizer = load_tokenizer(location.name, location.revision, settings)

    precision = hardware.choose_precision(settings, device)
    if run and settings.precision == "auto":
        used = run.record["choices"]["precision"]
        precision = used if used == "fp32" or run.record["hardware"]["device"] == device.type else precision
    return Target(origin, tokenizer, run, given, settings, device, precision)


def explaining_memory(fix: str) -> AbstractContextManager[None]:
    return hardware.out_of_memory_as(lambda: Failure("the device ran out of memory", fix))
