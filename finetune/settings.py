"""Every setting, declared once: its flag, YAML key, keyword argument, help and reference entry.

A default of None means that the value is worked out from the model, the data or the hardware.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from datasets import Dataset

Path_: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = "Path_ | Sequence[Path_] | Dataset"

# "result" settings are part of a run's identity as given, "content" ones through what they point to.
Kind = Literal["result", "content", "hardware", "display"]
MetricName = Literal["exact", "number", "choice", "regex"]
MAX_NEW_TOKENS = 256


def setting(default: Any, group: str, kind: Kind, help: str, metavar: str | None = None) -> Any:
    metadata = {"group": group, "kind": kind, "help": help, "metavar": metavar}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Path_ = setting("HuggingFaceTB/SmolLM2-135M", "model", "content",
        "A Hub name, or a folder with a model, an adapter, a checkpoint or an earlier run.", "NAME")
    revision: str | None = setting(None, "model", "content",
        "The Hub branch, tag or commit of the model.", "REV")
    tokenizer: Path_ | None = setting(None, "model", "content",
        "A Hub name or folder to take the tokenizer from. Default: the model's.", "NAME")
    trust_remote_code: bool = setting(False, "model", "hardware",
        "Run Python code that comes with the model.")
    eos_token: str | None = setting(None, "model", "result",
        "The token that ends an example. Default: the tokenizer's.", "TOKEN")

    train: Data = setting("train.txt", "data", "content",
        "Training data: files, a folder or a Hub data set.", "DATA")
    valid: "Data | None" = setting(None, "data", "content",
        "Validation data. Default: valid.txt beside a train.txt, else 5% held out, at most 2,000 examples.",
        "DATA")
    subset: str | None = setting(None, "data", "result",
        "The config of a Hub data set.", "NAME")
    split: str | None = setting(None, "data", "result",
        "The split of a Hub data set to train on. Default: train.", "NAME")
    field: str | None = setting(None, "data", "result",
        "The key under which a JSON file keeps its array of rows.", "KEY")
    sample_by: Literal["line", "paragraph", "document"] = setting("line", "data", "result",
        "What one example is in a .txt file.")
    escapes: Literal["newline", "none"] | None = setting(None, "data", "result",
        r"Whether \n in a .txt file is a newline. Default: it is, unless the file plainly holds LaTeX or paths.")
    encoding: str | None = setting(None, "data", "result",
        "The encoding of the files. Default: UTF-8, with or without a BOM.", "NAME")
    skip_bad_rows: bool = setting(False, "data", "result",
        "Leave out rows that cannot be used, and count them.")
    max_length: int | None = setting(None, "data", "result",
        "The most tokens in one example. Default: the model's context, at most 4096.", "N")
    overflow: Literal["split", "drop", "truncate"] | None = setting(None, "data", "result",
        "What happens to longer examples. Default: plain text is split, anything else is refused.")

    prompt: str | None = setting(None, "format", "result",
        "The prompt, made of columns: 'Q: {question}\\nA:'. Default: detected from the columns.", "TEMPLATE")
    completion: str | None = setting(None, "format", "result",
        "The completion, made of columns: ' {answer}'.", "TEMPLATE")
    reasoning: str | None = setting(None, "format", "result",
        "The reasoning before the completion, made of columns: '{thought}'.", "TEMPLATE")
    train_on: Literal["replies", "all"] = setting("replies", "format", "result",
        "Train completions and assistant turns, or every token.")
    chat: bool | None = setting(None, "format", "result",
        "Whether pairs go into the chat template. Default: they do when the model has one.", "true|false")
    system: str | None = setting(None, "format", "result",
        "A system prompt for examples that have none.", "TEXT")
    chat_template: Path_ | None = setting(None, "format", "content",
        "A Jinja file to use as the chat template. Default: the model's own.", "FILE")
    template_arg: Mapping[str, Any] = setting({}, "format", "result",
        "An argument for the chat template, such as enable_thinking=false. Repeatable.", "NAME=VALUE")

    objective: Literal["tokens", "latent"] | None = setting(None, "training", "result",
        "Predict the next token, or its embedding with a small head on the frozen model. Default: tokens, unless "
        "--model is such a head.")
    latent_mse: float | None = setting(None, "training", "result",
        "The weight of mean squared error in the latent loss. Default: 0, or the saved head's.", "N")
    batch_size: int = setting(16, "training", "result",
        "Examples in each optimizer step.", "N")
    epochs: float | None = setting(None, "training", "result",
        "Passes over the training data. Default: 3.", "N")
    max_steps: int | None = setting(None, "training", "result",
        "Optimizer steps to train for, in place of --epochs.", "N")
    learning_rate: float | None = setting(None, "training", "result",
        "The peak learning rate. Default: 5e-5, or 2e-4 for adapters.", "RATE")
    warmup: float = setting(0.01, "training", "result",
        "Warm-up before the cosine decay: a share of the run if below 1, else a number of steps.", "N")
    weight_decay: float = setting(0.0, "training", "result",
        "AdamW's weight decay.", "N")
    optim: str | None = setting(None, "training", "result",
        "An optimizer, by its Transformers name. Default: adamw_bnb_8bit on CUDA, else adamw_torch_fused.",
        "NAME")
    eval_steps: int | None = setting(None, "training", "result",
        "Evaluate and save every N steps. Default: every epoch, and at least ten times in runs over 1,000 steps.",
        "N")
    early_stopping: int | None = setting(None, "training", "result",
        "Stop once N evaluations in a row have not beaten the best. Default: train to the end.", "N")
    seed: int = setting(42, "training", "result",
        "Seeds the held-out split, the order of the examples, new weights and dropout.", "N")
    set: Mapping[str, Any] = setting({}, "training", "result",
        "Any other TrainingArguments field, such as adam_beta2=0.95. Repeatable.", "NAME=VALUE")

    metric: MetricName | None = setting(None, "answers", "result",
        "Also generate an answer to each validation example, and compare it with the example's own.")
    pattern: str | None = setting(None, "answers", "result",
        "For --metric regex: its last match, or that match's first group, is what is compared.", "REGEX")
    max_new_tokens: int | None = setting(None, "answers", "result",
        f"The most tokens in one answer. Default: {MAX_NEW_TOKENS} with --metric, else fewer in a shorter run.", "N")
    best_by: Literal["loss", "metric"] = setting("loss", "answers", "result",
        "What makes a checkpoint the best: the lowest eval loss, or the highest accuracy by --metric.")
    test: "Data | None" = setting(None, "answers", "content",
        "Files of test data, scored once, on the final model.", "DATA")
    samples: int = setting(3, "answers", "display",
        "How many validation prompts have their answers shown at each evaluation; 0 for none.", "N")

    method: Literal["full", "lora", "qlora"] | None = setting(None, "adapters", "result",
        "Train all weights, a LoRA adapter, or one on a 4-bit base. Default: full, unless an adapter is given.")
    lora_rank: int | None = setting(None, "adapters", "result",
        "LoRA's rank. Default: 16.", "N")
    lora_alpha: float | None = setting(None, "adapters", "result",
        "LoRA's alpha. Default: 32.", "N")
    lora_dropout: float | None = setting(None, "adapters", "result",
        "Dropout on the adapter's input. Default: 0.", "P")
    lora_targets: Sequence[str] | None = setting(None, "adapters", "result",
        "The layers to adapt, such as q_proj v_proj. Default: every linear layer of the text decoder.", "NAME")
    peft_config: Path_ | None = setting(None, "adapters", "content",
        "An adapter_config.json, to train any PEFT method.", "FILE")

    device: str | None = setting(None, "hardware", "hardware",
        "cpu, mps, cuda or cuda:N. Default: the best kind present, and every visible GPU.", "NAME")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting("auto", "hardware", "result",
        "The precision of the arithmetic. Trained weights are always kept in fp32.")
    max_batch_tokens: int | None = setting(None, "hardware", "hardware",
        "Tokens in each micro-batch; it never changes a step's examples. Default: chosen for the hardware.", "N")
    compile: bool | None = setting(None, "hardware", "hardware",
        "Compile the model's repeated blocks. Default: when the run is long enough to repay it.", "true|false")
    shard: bool | None = setting(None, "hardware", "hardware",
        "Spread the weights, gradients and optimizer state over the GPUs, with FSDP2. Default: when the model is too "
        "large for one.", "true|false")
    plain: bool = setting(False, "hardware", "result",
        "Turn every shortcut off: padded batches, the model's own attention and loss, and fp32 unless "
        "--precision is given.")

    output_dir: Path_ | None = setting(None, "output", "display",
        "The run folder. Default: runs/<model>-<hash of the settings, data and model>.", "DIR")
    restart: bool = setting(False, "output", "display",
        "Move the run in that folder aside, and start again.")
    save_minutes: float = setting(15.0, "output", "display",
        "Also save a checkpoint when this many minutes have passed since the last one.", "N")
    dry_run: bool = setting(False, "output", "display",
        "Stop after the rehearsal, with its estimate of time, memory and disk.")
    preview_samples: int | Literal["all"] = setting(8, "output", "display",
        "How many examples preview_samples.jsonl holds.", "N|all")
    step: int | None = setting(None, "output", "display",
        "Also preview this optimizer step, in preview_step_N.jsonl.", "N")
    strict: bool = setting(False, "output", "display",
        "Stop on warnings too.")
    allow: Sequence[str] = setting((), "output", "display",
        "Accept the findings of these checks.", "NAME")
# fmt: on

    def given(self, *kinds: Kind) -> dict[str, Any]:
        """The settings of these kinds that differ from their defaults."""
        defaults = Settings()
        return {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.metadata["kind"] in kinds and getattr(self, each.name) != getattr(defaults, each.name)
        }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
