"""What the terminal says before the first step and after the last."""

import shlex

from finetune.model.probes import UNASKED
from finetune.results.record import Run
from finetune.terminal import complain, duration, fact, plural, say, size


def show_setup(run: Run) -> None:
    record = run.record
    choices, parameters, estimate = record["choices"], record["parameters"], record["estimate"]
    many = f"{choices['processes']} processes on " * (choices["processes"] > 1)
    fact("device", f"{many}{record['hardware']['name']}, {choices['precision']}, {choices['optim']}")
    share = parameters["trainable"] / parameters["total"]
    fact("trainable", f"{parameters['trainable']:,} of {parameters['total']:,} parameters ({share:.1%})")
    shortcuts = {key.replace("_", " ").replace("lora", "LoRA"): each for key, each in record["shortcuts"].items()}
    used = [name for name, each in shortcuts.items() if each["on"] and name != "mixed precision"] or ["plain path"]
    used.append(f"micro-batches of up to {choices['max_batch_tokens']:,} tokens")
    used += ["activation checkpointing"] * choices["activation_checkpointing"]
    for name, shortcut in shortcuts.items():
        if shortcut["reason"] not in (None, *UNASKED):
            used[-1] += f"\nno {name}: {shortcut['reason']}"
    fact("batches", ", ".join(used))
    fact(
        "estimate",
        f"{duration(estimate['seconds'])}, {size(estimate['peak_memory_bytes'])} of memory, "
        f"{size(estimate['disk_bytes'])} of disk",
    )
    say()


def show_ending(run: Run) -> None:
    metrics = run.metrics
    before, after = metrics["base_eval_loss"], metrics["eval_loss"]
    change = f"{after / before - 1:+.0%}, " if before else ""
    say()
    fact("eval loss", f"{before:.4f} before, {after:.4f} after ({change}best at step {metrics['best_step']})")
    if metrics["stopped_early"]:
        fact("stopped", f"early, at step {metrics['steps']} of {run.record['plan']['steps']}")
    fact(
        "took",
        f"{duration(metrics['seconds'])}, {metrics['tokens_per_second']:,.0f} tokens/s, "
        f"{size(metrics['peak_memory_bytes'])} of memory",
    )
    fact("model", str(run.final))
    folder, logs = (
        shlex.quote(str(run.folder)),
        shlex.quote(str(run.folder.parent if run.folder.parent.name == "runs" else run.folder)),
    )
    fact("next", f"python -m finetune generate {folder}\ntensorboard --logdir {logs}")
    if not run.final.is_dir():
        complain("warning", f"{run.final} is gone\n  fix: give the best checkpoint in its place, or --restart")
    if metrics["skipped_steps"]:
        complain("note", f"{plural(metrics['skipped_steps'], 'step')} overflowed fp16, and changed no weights")
    if after >= before:
        complain(
            "warning",
            "no checkpoint beats the base model on the validation data; final/ holds the least bad one\n"
            "  fix: try a lower --learning-rate, and check that the validation data is like the training data",
        )
