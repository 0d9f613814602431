"""The preview in the terminal."""

from finetune import terminal
from finetune.checks import Finding
from finetune.job import Job
from finetune.terminal import plural


def show_preview(job: Job, findings: list[Finding], examples: bool) -> None:
    """Findings that stop the run are left to `checks.enforce`, so that each is printed once."""
    for label, text in job.facts.items():
        terminal.fact(label, text)
    terminal.fact("train", f"{job.data.train_input.name}: {plural(len(job.data.train), 'example')}")
    terminal.fact("valid", plural(len(job.data.valid), "example"))
    terminal.fact("steps", f"{job.plan.steps:,}")
    for finding in findings:
        if not finding.stops(job.settings):
            terminal.complain(finding.level, f"{finding.describe()}\n  fix: {finding.fix}")
