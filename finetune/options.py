"""The settings of the commands that read a run. Fields before KW_ONLY are positional on the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from typing import Any, Literal

from finetune.settings import MAX_NEW_TOKENS, Data, MetricName, Path_, Settings, setting

_TARGET = "A run folder, its final/, a checkpoint, an adapter, or any model's folder or Hub name."


def same(name: str, help: str | None = None, **changed: Any) -> Any:
    """The declaration that `run` has for this flag."""
    declared = next(each for each in fields(Settings) if each.name == name)
    default = {} if declared.default is MISSING else declared.default
    return setting(**{"default": default, **declared.metadata, "help": help or declared.metadata["help"], **changed})


# fmt: off
@dataclass(frozen=True)
class TargetOptions:
    target: Path_ = setting(MISSING, "model", "content", _TARGET, "TARGET")
    _: KW_ONLY
    revision: str | None = same("revision")
    trust_remote_code: bool = same("trust_remote_code")
    device: str | None = same("device")


@dataclass(frozen=True, kw_only=True)
class AnsweringOptions(TargetOptions):
    precision: Literal["auto", "bf16", "fp16", "fp32"] = same("precision",
        "The precision of the arithmetic; auto is the run's own, on the kind of device that it was trained on.")
    tokenizer: Path_ | None = same("tokenizer")
    eos_token: str | None = same("eos_token")
    chat: bool | None = same("chat")
    system: str | None = same("system")
    chat_template: Path_ | None = same("chat_template")
    template_arg: Mapping[str, Any] = same("template_arg")
    max_new_tokens: int = same("max_new_tokens", "The most tokens in one answer.", default=MAX_NEW_TOKENS)


@dataclass(frozen=True)
class GenerateOptions(AnsweringOptions):
    prompt: str | None = setting(None, "answers", "result",
        "What to answer. Without it, each line that you type is answered.", "[PROMPT]")
    _: KW_ONLY
    base: bool = setting(False, "answers", "display",
        "Show the untuned model's answer too.")
    temperature: float = setting(0.0, "answers", "result",
        "Sample at this temperature; 0 always takes the likeliest token.", "N")
    seed: int = same("seed", "Seeds the sampling.", group="answers")
    escapes: Literal["newline", "none"] | None = same("escapes",
        r"Whether \n in the prompt is a newline. Default: as in the run's data.", group="answers")


@dataclass(frozen=True, kw_only=True)
class EvalOptions(AnsweringOptions):
    valid: "Data | None" = same("valid", "The data to score. Default: the run's own validation examples.")
    subset: str | None = same("subset")
    field: str | None = same("field")
    sample_by: Literal["line", "paragraph", "document"] | None = same("sample_by", default=None)
    escapes: Literal["newline", "none"] | None = same("escapes")
    encoding: str | None = same("encoding")
    skip_bad_rows: bool = same("skip_bad_rows")
    max_length: int | None = same("max_length")
    overflow: Literal["split", "drop", "truncate"] | None = same("overflow")
    prompt: str | None = same("prompt")
    completion: str | None = same("completion")
    reasoning: str | None = same("reasoning")
    train_on: Literal["replies", "all"] | None = same("train_on",
        "Score completions and assistant turns, or every token. Default: as the run did.", default=None)
    metric: MetricName | None = same("metric",
        "Also generate an answer to each example, and compare it with the example's own.")
    pattern: str | None = same("pattern")
    max_batch_tokens: int | None = same("max_batch_tokens", "Tokens in each batch. Default: chosen for the hardware.")
    output: Path_ | None = setting(None, "output", "display",
        "A new JSONL file for each example's figures. Default: eval-<hash>.jsonl, in the run's folder or runs/.",
        "FILE")
    json: bool = setting(False, "output", "display",
        "Print the figures as JSON, and nothing else.")


@dataclass(frozen=True)
class ExportOptions(TargetOptions):
    target: Path_ = setting(MISSING, "model", "content", "A run folder, its final/, a checkpoint or an adapter.", "RUN")
    _: KW_ONLY
    to: Path_ | None = setting(None, "output", "display",
        "The folder to write. It must be new or empty.", "DIR")
    dtype: Literal["fp32", "bf16", "fp16"] = setting("fp32", "output", "result",
        "The type of the saved weights. 16 bits halve the size, and round small updates away.")
    valid: "Data | None" = same("valid", "The data to check it on. Default: the run's own validation examples.")


@dataclass(frozen=True)
class CompareOptions:
    runs: Sequence[Path_] = setting((), "runs", "content",
        "Run folders, or folders of them. Default: all in runs/.", "[RUN ...]")
    _: KW_ONLY
    json: bool = setting(False, "output", "display",
        "Print a JSON list with an object for each run, and nothing else.")
# fmt: on
