"""report.html: how a run went, whether it finished or stopped."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from finetune import terminal
from finetune.errors import Interrupted, OutOfMemory
from finetune.files import write_atomically
from finetune.previews.charts import LineChart, line_chart
from finetune.previews.page import MOST_BYTES
from finetune.previews.render import render
from finetune.previews.tokens import Speller
from finetune.results.changes import least_improved, recurring, spikes
from finetune.results.evaluation import Evaluation, before_and_after
from finetune.results.record import REPORT, Run, ending
from finetune.results.summary import has_improved, outcome, setup, took
from finetune.training import checkpoints
from finetune.training.guard import History
from finetune.training.job import TrainingJob
from finetune.training.session import Session

# What the page holds when there is room.
PIECES_OF_AN_EXAMPLE = 512
EXAMPLES, SAMPLES, SPIKES = 8, 32, 20


@contextmanager
def reporting_a_stop(session: Session, run: Run) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        at_once = isinstance(error, Interrupted) and not error.saved
        if run.writable and not at_once and not isinstance(error, OutOfMemory):  # after which the run carries on
            with suppress(OSError):  # the error at hand matters more
                write_report(session.job, Run(run.folder, run.record | ending(error)), session.history)
                terminal.fact("report", str(run.folder / REPORT))
        raise


def write_report(job: TrainingJob, run: Run, history: History) -> None:
    steps = [each for each in history if "loss" in each]
    best = checkpoints.best(checkpoints.sealed(run.folder))
    before, after = Evaluation.load(run.folder, 0), Evaluation.load(run.folder, best.step) if best else None
    changes, worse = (
        least_improved(job.data.valid, before.losses, after.losses, EXAMPLES) if before and after else ([], 0)
    )
    found = spikes(np.array([each["loss"] for each in steps if math.isfinite(each["loss"])]))
    highest = [(steps[step - 1], usual, job.sources_of(step)) for step, usual in found[:SPIKES]]
    finished, speller = run.status == "finished", Speller(job.tokenizer)
    fixed = {
        "job": job,
        "run": run,
        "steps_done": len(steps),
        "best": best,
        "improved": finished and has_improved(run),
        "outcome": outcome(run) if finished else _so_far(history, best),
        "setup": job.facts | setup(run),
        "charts": _charts(history),
        "worse": worse,
        "spike_count": len(found),
        "spikes": highest,
        "suspects": recurring([sources for *_, sources in highest]),
    }
    for halvings in range(PIECES_OF_AN_EXAMPLE.bit_length()):
        most = PIECES_OF_AN_EXAMPLE >> halvings
        shown = [(each, each.pieces(speller, most)) for each in changes]
        page = render(REPORT, most=most, samples=before_and_after(before, after)[:SAMPLES], changes=shown, **fixed)
        if len(page.encode()) <= MOST_BYTES:
            break
    write_atomically(run.folder / REPORT, page)


def _so_far(history: History, best: checkpoints.Checkpoint | None) -> dict[str, str]:
    lines = {}
    if best:
        lines["eval loss"] = f"{history[0]['eval_loss']:.4f} before, {best.eval_loss:.4f} at step {best.step}"
    if timed := [each for each in history if "elapsed" in each]:
        tokens, seconds = (sum(each[key] for each in timed) for key in ("tokens", "seconds"))
        lines["took"] = took(timed[-1]["elapsed"], tokens / seconds, max(each["peak_memory_bytes"] for each in timed))
    return lines


def _charts(history: History) -> dict[str, LineChart]:
    def series(key: str, scale: float = 1.0) -> tuple[list[float], list[float]]:
        entries = [each for each in history if each.get(key) is not None]
        return [each["step"] for each in entries], [each[key] * scale for each in entries]

    (steps, tokens), (_, seconds) = series("tokens"), series("seconds")
    wanted: dict[str, dict[str, Any]] = {
        "Loss": {"training": series("loss"), "validation": series("eval_loss")},
        "Answers, in %": {"stop by themselves": series("eval_stopped", 100), "right": series("eval_accuracy", 100)},
        "Learning rate": {"": series("learning_rate")},
        "Gradient norm": {"": series("grad_norm")},
        "Tokens a second": {"": (steps, np.divide(tokens, seconds))},
        "Peak memory, in GB": {"": series("peak_memory_bytes", 1e-9)},
    }
    return {title: line_chart(lines) for title, lines in wanted.items() if any(each[0] for each in lines.values())}
