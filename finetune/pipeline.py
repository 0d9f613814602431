"""The way through: prepare, check and preview; then load, rehearse, train and save."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from finetune import terminal
from finetune.checks import Finding, enforce, refuse_unknown_checks, run_checks
from finetune.data.collate import Layout
from finetune.errors import InputError
from finetune.model import hardware
from finetune.previews import show_preview, write_previews
from finetune.results.folder import claim
from finetune.results.record import Run
from finetune.results.summary import show_ending, show_setup
from finetune.settings import Settings
from finetune.training.job import TrainingJob, first_budget, make_job


def preview(settings: Settings) -> Run:
    with _previewed(settings, to_train=False) as (_, _, run):
        terminal.fact("next", "the same flags with `python -m finetune run` train it")
        return run


def run(settings: Settings) -> Run:
    # These import the Trainer, which takes longer than a whole preview.
    from finetune.results.final import finish
    from finetune.training import checkpoints
    from finetune.training.rehearsal import rehearse
    from finetune.training.train import open_session, train

    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("finetune trains in one process", "start it without torchrun or accelerate launch")
    device = hardware.choose_device(settings.device)
    with _previewed(settings, to_train=True) as (job, findings, run):
        if run.status == "finished":
            terminal.say("\nThis run has finished already; --restart trains it again.")
            show_ending(run)
            return run
        start = checkpoints.newest_intact(run.folder)
        session = open_session(job, run, device, start)
        estimate = rehearse(session, start.step if start else 0)
        run.update(choices=session.choices(), estimate=vars(estimate))
        write_previews(run.folder, job, findings, session.layout)
        show_setup(run)
        if settings.dry_run:
            return run
        with run.running():
            train(session, start)
            finish(session, run)
        show_ending(run)
        return run


@contextmanager
def _previewed(settings: Settings, to_train: bool) -> Iterator[tuple[TrainingJob, list[Finding], Run]]:
    refuse_unknown_checks(settings)
    job = make_job(settings)
    findings = run_checks(job)
    with claim(job, findings, to_train) as run:
        layout = Layout(not settings.plain, first_budget(job, "cpu"), job.shares_prefixes)
        if chosen := run.record.get("choices"):
            layout = Layout(chosen["flat"], chosen["max_batch_tokens"], chosen["share"])
        write_previews(run.folder, job, findings, layout)
        show_preview(job, findings, examples=not to_train)
        terminal.fact("preview", f"{run.folder / 'preview.html'}\n{run.folder / 'preview_first_batch.jsonl'}")
        enforce(findings, settings)
        yield job, findings, run
