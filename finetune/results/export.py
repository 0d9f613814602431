"""`finetune export`: a plain Transformers model, which gets its name only once it has been loaded back and scored."""

import gc
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from safetensors import SafetensorError
from transformers import GenerationConfig

from finetune import terminal
from finetune.errors import Failure, InputError, first_line
from finetune.files import write_atomically
from finetune.model import adapters, hardware
from finetune.model.forward import Model
from finetune.model.load import is_quantised, load_base
from finetune.model.method import saved_method
from finetune.model.origin import find_model
from finetune.model.saved import copy_processors, describe, open_model
from finetune.options import ExportOptions
from finetune.results import scoring
from finetune.results.card import model_card
from finetune.results.scoring import Examples
from finetune.results.target import Target, explaining_memory, find_target
from finetune.settings import Settings

CPU = torch.device("cpu")
# How far the loss may move, as a share of it (or of 1, if it is smaller), by the type of the export.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 3e-2}
# Any text shows whether two models are the same.
SAMPLE = "The ferry leaves the north pier at 7:45, and takes about two hours if the weather holds."


def export(options: ExportOptions) -> dict[str, Any]:
    destination = _destination(options)
    target = find_target(options)
    target.require_text("export")
    if not target.origin.adapter and not target.origin.trained_with():
        raise InputError(f"{options.target} is a plain model already", "give a run, a checkpoint or an adapter")
    examples = scoring.own_examples(target) if options.valid is None else scoring.read_examples(target, options.valid)
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(".partial", f".{destination.name}.", destination.parent)
    except OSError as error:
        raise InputError(f"--to {options.to} cannot be written: {error.strerror}", "give another folder") from None
    with scratch, explaining_memory("use --device cpu, or --dtype bf16"):
        try:
            folder, figures = _best_export(target, examples, options.dtype, Path(scratch.name))
            write_atomically(folder / "README.md", model_card(target, destination.name, figures))
            if destination.exists():
                destination.rmdir()  # which fails, like the renaming, if files have appeared there
            folder.rename(destination)
        except (OSError, SafetensorError) as error:
            raise Failure(
                f"{options.to} cannot be written: {first_line(error)}", "free some space, or give another --to"
            ) from None
    _show(target, figures, options)
    return figures | {"folder": str(options.to)}


def _destination(options: ExportOptions) -> Path:
    if not options.to:
        raise InputError("export needs a folder to write", "add --to DIR")
    path = Path(os.path.realpath(Path(options.to).expanduser()))
    if path.exists() and (not path.is_dir() or any(path.iterdir()) or path == Path.cwd()):
        raise InputError(f"--to {options.to} exists, and is never overwritten", "give a new folder")
    return path


def _best_export(target: Target, given: Examples | None, dtype: str, scratch: Path) -> tuple[Path, dict[str, Any]]:
    examples = given or _sample(target)
    bases = ["original"]
    if is_quantised(target.origin) or saved_method(target.origin).four_bit:
        # The adapter has learnt to suit the rounded weights; only real data can show that the original ones do better.
        bases = ["dequantised", *bases] if given and not is_quantised(target.origin) else ["dequantised"]
    losses = {}
    for base in bases:
        _save(_merged(target, base, dtype).to(hardware.DTYPES[dtype]), target, examples, scratch / base)
        _free(target)
        saved = find_model(Settings(model=scratch / base, trust_remote_code=target.origin.trust_remote_code))
        losses[base] = _loss(load_base(saved, target.device, hardware.DTYPES[dtype]), dtype, target, examples)
        _free(target)
    # Not in the run's precision: bf16 arithmetic alone moves the loss of some models by several per cent.
    before = _loss(open_model(target.origin, target.device, dtype), dtype, target, examples)

    faithful = losses[bases[0]]
    if not abs(faithful - before) <= TOLERANCES[dtype] * max(before, 1):
        raise Failure(
            f"the export is not the trained model, and was not kept: a loss of {before:.4f} became {faithful:.4f}",
            "leave out --dtype" if dtype != "fp32" else "use the run's final/ as it is, and report this fault",
        )
    best = min(bases, key=losses.__getitem__)
    figures = {"dtype": dtype, "base": best, "eval_loss_by_base": losses, "on_sample_text": not given}
    return scratch / best, figures | {"trained_eval_loss": before, "eval_loss": losses[best]}


def _sample(target: Target) -> Examples:
    plain = replace(target, settings=Settings(), given={})
    return scoring.read_examples(plain, Dataset.from_dict({"text": [SAMPLE]}))


def _merged(target: Target, base: str, dtype: str) -> Model:
    """In fp32, and on the CPU, where there is most room."""
    origin = target.origin
    if base == "original":
        model = load_base(origin, CPU, torch.float32)
    else:
        model = load_base(origin, CPU, hardware.DTYPES[dtype], four_bit=True)
        try:
            model = model.dequantize(torch.float32).to(torch.float32)
        except NotImplementedError:
            raise InputError(
                f"{origin.base.name} is quantised in a way that cannot be undone, so nothing can be merged into it",
                "use the adapter as it is: peft.AutoPeftModelForCausalLM.from_pretrained loads its folder",
            ) from None
    return adapters.merge(adapters.load_adapter(model, origin.adapter, trainable=False)) if origin.adapter else model


def _save(model: Model, target: Target, examples: Examples, folder: Path) -> None:
    # Without the check of sampling settings, which an adapter's base may fail though it loads.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    target.tokenizer.save_pretrained(folder)
    if target.origin.trained_with():
        base = target.untuned()  # an export may be published, so it names no path
        describe(folder, examples.format, target.settings, base if base and base.revision else None)
    copy_processors(target.origin, folder)


def _loss(model: Model, precision: str, target: Target, examples: Examples) -> float:
    budget = scoring.batch_tokens(target)
    forward = scoring.proven_forward(model, precision, examples, budget)
    if forward.precision != precision and all(each.dtype == torch.float32 for each in model.parameters()):
        terminal.complain("warning", f"this model's arithmetic is unsafe in {precision}, so it was scored in fp32")
    sums = scoring.loss_sums(forward, examples.data, budget)
    return float(sums.sum() / examples.data.trained_lengths.sum())


def _free(target: Target) -> None:
    gc.collect()
    hardware.release_memory(target.device)


def _show(target: Target, figures: dict[str, Any], options: ExportOptions) -> None:
    source = "the adapter" if target.origin.adapter else "the trained model"
    terminal.fact(
        "loss" if figures["on_sample_text"] else "eval loss",
        f"{figures['eval_loss']:.4f} exported, "
        f"{figures['trained_eval_loss']:.4f} for {source}, both in {figures['dtype']}"
        + "\non one sample sentence; --valid checks it on your data"
        * figures["on_sample_text"],
    )
    if target.run and (used := target.run.record["choices"]["precision"]) != figures["dtype"]:
        terminal.fact("", f"the run measured its losses in {used}, so they may differ")
    if "dequantised" in (losses := figures["eval_loss_by_base"]):
        measured = ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
        terminal.fact("base", f"merged into the {figures['base']} weights (loss: {measured})")
    terminal.fact("model", str(options.to))
