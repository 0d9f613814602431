"""Where a model comes from, and what can be known of it without its weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    StrictDataclassError,
)
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from finetune.errors import InputError, first_line
from finetune.files import read_json
from finetune.settings import Settings

ADAPTER_CONFIG = "adapter_config.json"
# Saved beside trained weights: the format of the examples, and whether the base was quantised.
TRAINED_WITH = "finetune.json"
DEFAULT_MAX_LENGTH = 4096


@dataclass(frozen=True)
class Location:
    """A folder, or a Hub name pinned to a commit."""

    name: str
    revision: str | None = None

    def file(self, name: str) -> Path | None:
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except (RemoteEntryNotFoundError, LocalEntryNotFoundError):
            return None

    def identity(self) -> str:
        """For a folder, blocks from all over each weight file: reading 100 GB would hold up every preview."""
        if self.revision:
            return f"{self.name}@{self.revision}"
        digest = xxhash.xxh3_128()
        patterns = ("config.json", ADAPTER_CONFIG, "*.safetensors", "*model*.bin")
        for path in sorted({each for pattern in patterns for each in Path(self.name).glob(pattern)}):
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, max(4096, size // 2048)):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()


@dataclass(frozen=True)
class Origin:
    base: Location
    adapter: Location | None
    config: PreTrainedConfig
    trust_remote_code: bool

    @property
    def given(self) -> Location:
        return self.adapter or self.base

    def having(self, name: str) -> Location:
        """An adapter's own tokenizer or generation config comes before its base's."""
        return self.given if self.given.file(name) else self.base

    def identity(self) -> str:
        return " + ".join(each.identity() for each in (self.base, self.adapter) if each)

    def trained_with(self) -> dict[str, Any]:
        path = Path(self.given.name, TRAINED_WITH)
        return _read_object(path) if path.is_file() else {}

    def generation_config(self) -> GenerationConfig:
        path = self.having("generation_config.json").file("generation_config.json")
        if not path:
            return GenerationConfig.from_model_config(self.config)
        try:
            return GenerationConfig.from_dict(_read_object(path))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} cannot be used: {first_line(error)}", "mend that setting") from None

    def stop_ids(self) -> list[int]:
        ids = self.generation_config().eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or [])

    def context(self, virtual_tokens: int = 0) -> int | None:
        """The most tokens that the model can take, if it has a limit."""
        text = self.config.get_text_config()
        limits = (
            getattr(text, name, None) or 0 for name in ("max_position_embeddings", "max_seq_len", "context_length")
        )
        return next((each - virtual_tokens for each in limits if each > 0), None)


def choose_max_length(wanted: int | None, context: int | None) -> int:
    if wanted and context and wanted > context:
        raise InputError(
            f"--max-length {wanted} is more than the {context} tokens that this model can take",
            f"use --max-length {context} or less",
        )
    return wanted or min(context or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)


def find_model(settings: Settings) -> Origin:
    given = _locate(str(settings.model), settings.revision)
    base, adapter = given, None
    # Some tools save the base's config.json beside an adapter.
    if path := given.file(ADAPTER_CONFIG):
        base, adapter = _base_of(given, path), given
    try:
        config = AutoConfig.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=settings.trust_remote_code
        )
    except (OSError, ValueError, TypeError, KeyError, StrictDataclassError) as error:
        if "trust_remote_code" in str(error):
            raise untrusted(base) from None
        raise InputError(
            f"the config of {base.name} cannot be used: {first_line(error)}",
            "check its config.json; a very new architecture needs `pip install --upgrade transformers`",
        ) from None
    if config.is_encoder_decoder:
        raise not_causal(base, config)
    return Origin(base, adapter, config, settings.trust_remote_code)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return {**read_json(path)}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {first_line(error)}", "mend it, or fetch it again") from None


def _base_of(adapter: Location, path: Path) -> Location:
    saved = _read_object(path)
    name = saved.get("base_model_name_or_path")
    if not name or not (saved.get("peft_type") or saved.get("objective")):
        raise InputError(f'{path} needs both "peft_type" and "base_model_name_or_path"', "add the one that it lacks")
    if (task := saved.get("task_type")) not in (None, "CAUSAL_LM"):
        raise InputError(f"the adapter in {adapter.name} is for the task {task}", "give --model one for CAUSAL_LM")
    # Whoever points an adapter at a local copy of its base leaves the revision in the file.
    revision = None if Path(name).expanduser().is_dir() else saved.get("revision")
    return _locate(name, revision, f"the base of {adapter.name}")


def untrusted(location: Location) -> InputError:
    return InputError(
        f"{location.name} needs its own Python code to be run", "read that code, then pass --trust-remote-code"
    )


def not_causal(location: Location, config: PreTrainedConfig) -> InputError:
    return InputError(
        f"{location.name} is a {config.model_type} model, which is not a causal language model",
        "give --model a decoder-only model, such as HuggingFaceTB/SmolLM2-135M",
    )


def _locate(name: str, revision: str | None, role: str = "the model") -> Location:
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision:
            raise InputError(f"--revision has no effect on the folder {name}", "leave it out, or give a Hub name")
        return Location(str(_model_folder(path).resolve()))
    if (
        path.exists()
        or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
        or path.parent != Path()
        and path.parent.is_dir()
    ):
        raise InputError(
            f"{role}, {name}, is not a folder", "give a Hub name, or a folder that holds config.json and the weights"
        )
    problem: Exception
    for marker in ("config.json", ADAPTER_CONFIG):
        try:
            # The cache keeps each file in a folder named after its commit.
            return Location(name, Path(hf_hub_download(name, marker, revision=revision)).parent.name)
        except GatedRepoError:
            raise InputError(
                f"{name} is gated", f"accept its terms at https://huggingface.co/{name}, then run `hf auth login`"
            ) from None
        except (OSError, ValueError, RemoteEntryNotFoundError) as error:
            problem = error
    raise InputError(
        f"{role}, {name}, is not a folder, and the Hub did not give it: {first_line(problem)}",
        "check the spelling, the revision and the connection; for a private model, run `hf auth login`",
    )


def _model_folder(path: Path) -> Path:
    if (path / "run.json").is_file():
        if not (path / "final").is_dir():
            raise InputError(
                f"the run in {path} has not finished", "resume it with its own command, or give one of its checkpoints"
            )
        return path / "final"
    if not (path / "config.json").is_file() and not (path / ADAPTER_CONFIG).is_file():
        raise InputError(f"{path} holds no config.json", "give a folder with a model, an adapter or a finished run")
    return path
