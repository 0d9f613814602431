"""The end of a run: final/, proven by loading it back, and the figures."""

import gc
import shutil
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from transformers import TrainerState

from finetune.errors import Failure
from finetune.files import write_atomically, write_json
from finetune.model import hardware, shards
from finetune.model.norms import rms_norms
from finetune.model.origin import Location
from finetune.model.probes import measure_head
from finetune.model.saved import open_model
from finetune.results import metrics, scoring
from finetune.results.evaluate import example_lines
from finetune.results.record import Run
from finetune.results.report import write_report
from finetune.training import checkpoints, ranks, sharding
from finetune.training.build import saved_from
from finetune.training.session import Session

PARTIAL = ".final.partial"


def finish(session: Session, run: Run, state: TrainerState) -> None:
    """The session's model gives way to the final one, so that two copies are never in memory."""
    best = ranks.on_main(_copy_the_best, run)
    session.with_the_model(_verify, session, Location(str(run.folder / PARTIAL)), best)
    ranks.on_main(_put_in_place, run)
    run.record = ranks.on_main(_record, session, run, state, best, session.with_the_model(_test, session))


def _copy_the_best(run: Run) -> checkpoints.Checkpoint:
    best = checkpoints.best_intact(run.folder)
    if not best:
        raise Failure(
            f"no evaluated checkpoint in {run.folder} is whole",
            "check the disk; the same command trains the lost steps again",
        )
    checkpoints.copy_model(best.path(run.folder), run.folder / PARTIAL)
    return best


def _put_in_place(run: Run) -> None:
    checkpoints.flush(run.folder / PARTIAL)
    if run.final.exists():  # from a process that was killed before it could record the end
        shutil.rmtree(run.final.rename(run.folder / ".old-final.partial"))
    (run.folder / PARTIAL).rename(run.final)


def _record(
    session: Session, run: Run, state: TrainerState, best: checkpoints.Checkpoint, tested: dict[str, Any]
) -> dict[str, Any]:
    history = [each for each in state.log_history if "train_runtime" not in each]  # it counts micro-batches
    state.best_metric, state.best_global_step = best.eval_loss, best.step  # the Trainer goes by the loss alone
    state.best_model_checkpoint = str(best.path(run.folder))
    write_json(run.folder / "trainer_state.json", asdict(state) | {"log_history": history})
    trained, evaluated = _results(history, best)
    trained["stopped_early"] = state.global_step < session.job.plan.steps
    evaluated |= {"metric": session.job.settings.metric} if session.exam.metric else {}
    evaluated |= tested
    write_json(run.folder / "train_results.json", trained)
    write_json(run.folder / "eval_results.json", evaluated)
    ended = {"status": "finished", "metrics": evaluated | trained}
    write_report(session.job, Run(run.folder, run.record | ended), history)
    run.update(**ended)
    return run.record


def _verify(session: Session, folder: Location, best: checkpoints.Checkpoint) -> None:
    device, forward = session.device, session.forward
    shards.discard(session.model)
    gc.collect()  # the Trainer, with the optimizer's state
    hardware.release_memory(device)
    load = partial(open_model, saved_from(session.job, folder), precision=forward.precision)
    if session.sharded:
        model = sharding.load(session.job, device, forward.precision, partial(load, torch.device("cpu")))
    else:
        model = load(device)
    objective, norms = forward.objective and measure_head(model), forward.norms and rms_norms(model)
    session.forward = forward = replace(forward, model=model, objective=objective, norms=norms)
    losses, expected = shards.agreed(model, forward.losses(session.witnesses).cpu()), torch.tensor(best.witness)
    # Kernels may differ from those that made the witness, if the run has moved to other hardware.
    rounding = max(1e-4, 4 * torch.finfo(hardware.DTYPES[forward.precision]).eps)
    if not (losses - expected).norm() <= rounding * expected.norm().clamp(min=1):
        raise Failure(
            f"{best.path(session.folder)} does not load back as the model that was trained: a loss of "
            f"{expected.mean():.4f} has become {losses.mean():.4f}",
            "keep that folder, and report the model and the method as a fault of finetune",
        )


def _test(session: Session) -> dict[str, Any]:
    job, exam, forward, budget, graded = session.job, session.exam, session.forward, session.max_batch_tokens, {}
    if not job.test:
        return {}
    data = job.test.examples
    sums = scoring.loss_sums(forward, data, budget)
    figures = {"examples": len(data), "loss": float(sums.sum() / data.trained_lengths.sum())}
    if exam.metric:
        asked = metrics.questions(data, job.tokenizer, exam.limits.stop_ids, exam.metric)
        graded = metrics.answer_and_grade(forward, asked, job.tokenizer, exam.metric, exam.limits, budget)
        figures |= metrics.summarise(list(graded.values()))
    if ranks.is_main():
        write_atomically(session.folder / "test_examples.jsonl", example_lines(data, sums, graded))
    return {f"test_{name}": value for name, value in figures.items()}


def _results(history: list[dict[str, Any]], best: checkpoints.Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    steps = [each for each in history if "loss" in each]
    evaluations = {each["step"]: each for each in history if "eval_loss" in each}
    tokens, seconds = (sum(each[key] for each in steps) for key in ("tokens", "seconds"))
    trained = {
        "steps": len(steps),
        "skipped_steps": sum("skipped" in each for each in steps),
        "train_loss": sum(each["loss"] for each in steps) / len(steps),
        "tokens": tokens,
        "step_seconds": seconds,
        "seconds": steps[-1]["elapsed"] + evaluations[steps[-1]["step"]]["eval_runtime"],
        "tokens_per_second": tokens / seconds,
        "peak_memory_bytes": max(each["peak_memory_bytes"] for each in steps),
    }
    evaluated = {
        "base_eval_loss": evaluations[0]["eval_loss"],
        "eval_loss": best.eval_loss,
        "eval_perplexity": evaluations[best.step].get("eval_perplexity"),
        "best_step": best.step,
    }
    if "eval_accuracy" in evaluations[0]:
        for prefix, step in (("base_", 0), ("", best.step)):
            evaluated |= {prefix + name: evaluations[step][f"eval_{name}"] for name in ("accuracy", "stopped")}
    return trained, evaluated
