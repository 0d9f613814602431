"""What the terminal says before the first step and after the last."""

import shlex

from finetune.model.probes import UNASKED
from finetune.results.evaluation import Evaluation, before_and_after
from finetune.results.record import REPORT, Run
from finetune.terminal import complain, duration, fact, plural, say, size

LONGEST_SAMPLE = 200  # characters; the report has more


def setup(run: Run) -> dict[str, str]:
    record, lines = run.record, {}
    choices, parameters, estimate = record["choices"], record["parameters"], record["estimate"]
    many = f"{choices['processes']} processes on " * (choices["processes"] > 1)
    many = f"sharded over {many}" if choices.get("sharded") else many
    lines["device"] = f"{many}{record['hardware']['name']}, {choices['precision']}, {choices['optim']}"
    share = parameters["trainable"] / parameters["total"]
    lines["trainable"] = f"{parameters['trainable']:,} of {parameters['total']:,} parameters ({share:.1%})"
    shortcuts = {key.replace("_", " ").replace("lora", "LoRA"): each for key, each in record["shortcuts"].items()}
    used = [name for name, each in shortcuts.items() if each["on"] and name != "mixed precision"] or ["plain path"]
    used.append(f"micro-batches of up to {choices['max_batch_tokens']:,} tokens")
    used += ["activation checkpointing"] * choices["activation_checkpointing"]
    for name, shortcut in shortcuts.items():
        if shortcut["reason"] not in (None, *UNASKED):
            used[-1] += f"\nno {name}: {shortcut['reason']}"
    lines["batches"] = ", ".join(used)
    lines["estimate"] = (
        f"{duration(estimate['seconds'])}, {size(estimate['peak_memory_bytes'])} of memory, "
        f"{size(estimate['disk_bytes'])} of disk"
    )
    return lines


def show_setup(run: Run) -> None:
    for label, text in setup(run).items():
        fact(label, text)
    say()


def outcome(run: Run) -> dict[str, str]:
    """Of a finished run, by label."""
    metrics = run.metrics
    before, after = metrics["base_eval_loss"], metrics["eval_loss"]
    change = f"{after / before - 1:+.0%}, " if before else ""
    lines = {"eval loss": f"{before:.4f} before, {after:.4f} after ({change}best at step {metrics['best_step']})"}
    if "accuracy" in metrics:
        lines["accuracy"] = (
            f"{metrics['base_accuracy']:.1%} before, {metrics['accuracy']:.1%} after, by --metric {metrics['metric']}; "
            f"{metrics['stopped']:.0%} stop by themselves"
        )
    if "test_loss" in metrics:
        accuracy = f", accuracy {metrics['test_accuracy']:.1%}" if "test_accuracy" in metrics else ""
        lines["test"] = f"loss {metrics['test_loss']:.4f}{accuracy}, on {plural(metrics['test_examples'], 'example')}"
    if metrics["stopped_early"]:
        lines["stopped"] = f"early, at step {metrics['steps']} of {run.record['plan']['steps']}"
    lines["took"] = took(metrics["seconds"], metrics["tokens_per_second"], metrics["peak_memory_bytes"])
    return lines


def took(seconds: float, tokens_per_second: float, memory: int) -> str:
    return f"{duration(seconds)}, {tokens_per_second:,.0f} tokens/s, {size(memory)} of memory"


def has_improved(run: Run) -> bool:
    metrics = run.metrics
    return metrics["eval_loss"] < metrics["base_eval_loss"] or metrics.get("accuracy", 0) > metrics.get(
        "base_accuracy", 0
    )


def _show_sample(run: Run) -> None:
    for sample in before_and_after(*(Evaluation.load(run.folder, step) for step in (0, run.metrics["best_step"])))[:1]:
        prompt = sample["prompt"].replace("\n", r"\n")
        fact("prompt", "…" * (len(prompt) > LONGEST_SAMPLE) + prompt[-LONGEST_SAMPLE:])
        for label, each in (("before", sample["before"]), ("after", sample)):
            answer = each["answer"].replace("\n", r"\n")
            fact(label, answer[:LONGEST_SAMPLE] + "…" * (len(answer) > LONGEST_SAMPLE or not each["stopped"]))
        say()


def show_ending(run: Run) -> None:
    metrics = run.metrics
    say()
    _show_sample(run)
    for label, text in outcome(run).items():
        fact(label, text)
    fact("model", str(run.final))
    fact("report", str(run.folder / REPORT))
    folder, logs = (
        shlex.quote(str(run.folder)),
        shlex.quote(str(run.folder.parent if run.folder.parent.name == "runs" else run.folder)),
    )
    command = "eval" if run.record["model"]["method"] == "latent" else "generate"
    fact("next", f"python -m finetune {command} {folder}\ntensorboard --logdir {logs}")
    if not run.final.is_dir():
        complain("warning", f"{run.final} is gone\n  fix: give the best checkpoint in its place, or --restart")
    if metrics["skipped_steps"]:
        complain("note", f"{plural(metrics['skipped_steps'], 'step')} overflowed fp16, and changed no weights")
    if not has_improved(run):
        complain(
            "warning",
            "no checkpoint beats the base model on the validation data; final/ holds the least bad one\n"
            "  fix: try a lower --learning-rate, and check that the validation data is like the training data",
        )
