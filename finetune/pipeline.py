"""The way through: prepare, check and preview; then load, rehearse, train and save."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from finetune import terminal
from finetune.checks import Finding, enforce, refuse_unknown_checks, run_checks
from finetune.errors import OutOfMemory
from finetune.previews import show_preview, write_previews
from finetune.results.exam import Exam, set_exam
from finetune.results.folder import claim
from finetune.results.record import Run
from finetune.results.summary import show_ending, show_setup
from finetune.settings import Settings
from finetune.training import ranks, signals
from finetune.training.job import DIVERGING, likely_layout, make_job


def preview(settings: Settings) -> Run:
    with ranks.joined(settings), _previewed(settings, to_train=False) as (*_, run):
        terminal.fact("next", "the same flags with `python -m finetune run` train it")
        return run


def run(settings: Settings) -> Run:
    with signals.raising(), ranks.joined(settings):
        device = ranks.choose_device(settings)
        with _previewed(settings, to_train=True) as (exam, findings, run):
            if run.status == "finished":
                terminal.say("\nThis run has finished already; --restart trains it again.")
                show_ending(run)
                return run
            while True:
                try:
                    return _from_the_last_checkpoint(exam, findings, run, device)
                except OutOfMemory as error:
                    if ranks.count() > 1:  # the others are stuck in the step; the launcher starts all again
                        raise
                    terminal.complain("warning", str(error))
                gc.collect()  # the old model


def _from_the_last_checkpoint(exam: Exam, findings: list[Finding], run: Run, device: torch.device) -> Run:
    # These import the Trainer, which takes longer than a whole preview.
    from finetune.results.final import finish
    from finetune.results.report import reporting_a_stop
    from finetune.training.checkpoints import newest_intact
    from finetune.training.opening import open_session
    from finetune.training.rehearsal import rehearse
    from finetune.training.train import train

    job, start = exam.job, ranks.on_main(newest_intact, run.folder)
    session = open_session(job, exam, run, device, start)
    estimate = rehearse(session, start.step if start else 0)
    run.update(choices=session.choices(), shortcuts=session.shortcuts(), estimate=vars(estimate))
    ranks.on_main(write_previews, run.folder, job, findings, session.layout)
    show_setup(run)
    if not job.settings.dry_run:
        run.start()
        with reporting_a_stop(session, run):
            finish(session, run, train(session, start))
        show_ending(run)
    return run


@contextmanager
def _previewed(settings: Settings, to_train: bool) -> Iterator[tuple[Exam, list[Finding], Run]]:
    checked = replace(settings, allow=[each for each in settings.allow if each != DIVERGING])
    with ranks.together():
        refuse_unknown_checks(checked)
        job = make_job(settings)
        exam = set_exam(job)
    findings = ranks.on_main(run_checks, replace(job, settings=checked))
    with claim(job, findings, to_train) as run:
        ranks.on_main(write_previews, run.folder, job, findings, likely_layout(job, run.record.get("choices")))
        show_preview(job, findings, examples=not to_train)
        terminal.fact("preview", f"{run.folder / 'preview.html'}\n{run.folder / 'preview_first_batch.jsonl'}")
        ranks.on_main(enforce, findings, settings)
        yield exam, findings, run
