"""Settings from and to YAML, and the checks that their types cannot express."""

import codecs
import datetime
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from finetune.errors import InputError, suggestion
from finetune.settings import Settings, flag

# The least value of each number, and the value that it must stay below.
RANGES = {
    **dict.fromkeys(("batch_size", "max_steps", "eval_steps", "max_batch_tokens", "lora_rank", "step"), (1, math.inf)),
    **dict.fromkeys(
        ("warmup", "weight_decay", "preview_samples", "samples", "temperature", "latent_mse"), (0, math.inf)
    ),
    **dict.fromkeys(("epochs", "learning_rate", "lora_alpha", "save_minutes"), (math.ulp(0), math.inf)),
    **dict.fromkeys(("max_new_tokens", "early_stopping"), (1, math.inf)),
    "max_length": (2, math.inf),
    "lora_dropout": (0, 1),
    "seed": (0, 2**32),
}
PATHS = ("model", "tokenizer", "train", "valid", "test", "chat_template", "peft_config")


def choices(annotation: Any) -> tuple[str, ...]:
    """The words that a setting of this type may be, if it must be one of them."""
    kinds = [each for each in get_args(annotation) if each is not type(None)]
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return choices(kinds[0]) if len(kinds) == 1 else ()


def validated(settings: Any) -> Any:
    """Refuse every wrong value of a command's settings at once, and give each list one spelling."""
    problems = []
    for each in fields(settings):
        name, value = each.name, getattr(settings, each.name)
        if value is None and each.default is not None:
            problems.append((f"{flag(name)} needs a value", f"leave {flag(name)} out for its default"))
        elif value is not None and (words := choices(each.type)) and value not in words:
            problems.append(
                (f"{flag(name)} cannot be {value}", suggestion(str(value), words) or f"use {', '.join(words)}")
            )
        elif name in RANGES and value is not None and (name, value) != ("preview_samples", "all"):
            least, limit = RANGES[name]
            if not isinstance(value, int | float) or not least <= value < limit:
                wanted = ("above 0" if 0 < least < 1 else f"of {least} or more") + f", below {limit}" * (
                    limit < math.inf
                )
                problems.append((f"{flag(name)} cannot be {value!r}", f"give {flag(name)} a number {wanted}"))
    values = vars(settings)
    if values.get("epochs") and values.get("max_steps"):
        problems.append(("--epochs has no effect beside --max-steps", "give only one of them"))
    if values.get("compile") and values.get("plain"):
        problems.append(("--compile has no effect beside --plain", "give only one of them"))
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", values.get("device") or "auto"):
        problems.append((f"--device cannot be {settings.device}", "use cpu, mps, cuda or cuda:N"))
    try:
        codecs.lookup(values.get("encoding") or "utf-8")
    except LookupError:
        problems.append((f"--encoding {settings.encoding} is unknown", "use a Python codec, such as cp1252 or utf-16"))
    if problems:
        raise InputError("\n  ".join(each for each, _ in problems), "; ".join(fix for _, fix in problems))
    return replace(settings, **{name: _names(values[name]) for name in ("allow", "lora_targets") if values.get(name)})


def _names(value: Sequence[str]) -> tuple[str, ...]:
    return tuple(" ".join([value] if isinstance(value, str) else value).replace(",", " ").split())


def read_config(path: Path, known: Sequence[str]) -> dict[str, Any]:
    """Keys are the flags' names, with hyphens or underscores."""
    try:
        with path.open("rb") as file:
            values = yaml.safe_load(file) or {}
    except OSError as error:
        raise InputError(f"--config {path} cannot be read: {error.strerror}", "check the path") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid YAML: {' '.join(str(error).split())}",
            "mend that line; text with a colon or braces needs quotes",
        ) from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no settings", "write one on each line, such as `learning-rate: 1e-4`")
    values = {str(key).lstrip("-").replace("-", "_"): value for key, value in values.items()}
    if unknown := [key for key in values if key not in known]:
        fixes = (suggestion(key, known) or f"remove {key}" for key in unknown)
        raise InputError(f"{path}: no setting is called {' or '.join(unknown)}", " ".join(fixes))
    return values


def as_plain(value: Any) -> Any:
    """In JSON's own types, so that it equals what is read back from a file."""
    if isinstance(value, Mapping):
        return {str(key): as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(each) for each in value]
    if isinstance(value, os.PathLike | datetime.date):
        return str(value)
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def config_text(settings: Settings, revision: str | None) -> str:
    """A config that repeats the run from any folder."""

    def pinned(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [pinned(each) for each in value]
        if not isinstance(value, str | os.PathLike):
            return "<a datasets.Dataset that was given from Python>"
        return str(Path(value).absolute()) if Path(value).exists() else str(value)

    values = {}
    for each in fields(settings):
        value = revision if each.name == "revision" else getattr(settings, each.name)
        wanted = each.metadata["kind"] in ("result", "content") or each.name in ("trust_remote_code", "allow")
        if wanted and value not in (None, {}, ()):
            values[flag(each.name)[2:]] = pinned(value) if each.name in PATHS else as_plain(value)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
