"""Checks on all the data, before step 1."""

from difflib import get_close_matches

from finetune.checks import answers, cache, flagged, repeats, schedule, text
from finetune.checks.finding import Check, Finding, Problem
from finetune.errors import InputError
from finetune.job import Job
from finetune.settings import Settings

__all__ = ["CHECKS", "Finding", "check_rows", "enforce", "refuse_unknown_checks", "run_checks"]

CHECKS = {
    each.name: each
    for module in (flagged, text, repeats, answers, schedule)
    for each in vars(module).values()
    if isinstance(each, Check)
}
_LEVELS = ["error", "warning", "note"]


def refuse_unknown_checks(settings: Settings) -> None:
    for name in settings.allow:
        if name not in CHECKS:
            close = get_close_matches(name.lower(), CHECKS, n=1)
            fix = f"did you mean --allow {close[0]}?" if close else f"choose from {', '.join(CHECKS)}"
            raise InputError(f"--allow {name} names no check", fix)


def run_checks(job: Job) -> list[Finding]:
    """Every finding, the gravest first. One that the user has chosen or allowed is a note."""
    refuse_unknown_checks(job.settings)
    problems = cache.detect(job, [check for check in CHECKS.values() if check.cached])
    return _findings(job, {name: problems[name] if each.cached else each.detect(job) for name, each in CHECKS.items()})


def check_rows(job: Job) -> list[Finding]:
    """Only what was noticed while single rows were read and tokenized: the other checks are about training."""
    return _findings(job, {name: CHECKS[name].detect(job) for name in CHECKS if name in job.data.flags})


def _findings(job: Job, problems: dict[str, Problem | None]) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for name, problem in problems.items():
        check = CHECKS[name]
        cause = findings.get(check.symptom_of or "")
        if problem and not (cause and cause.level == "warning"):
            level = "note" if problem.chosen or name in job.settings.allow else check.level
            findings[name] = Finding(name, level, problem.count, problem.message, problem.fix, problem.rows)
    return sorted(findings.values(), key=lambda each: _LEVELS.index(each.level))


def enforce(findings: list[Finding], settings: Settings) -> None:
    """Raise one error that holds every finding that stops the run. The preview prints only the others."""
    stopping = [each for each in findings if each.stops(settings)]
    if not stopping:
        return
    *earlier, last = stopping
    message = "".join(f"{each.describe()}\n  fix: {_fix(each)}\nerror: " for each in earlier) + last.describe()
    raise InputError(message, _fix(last))


def _fix(finding: Finding) -> str:
    if finding.level == "warning":
        return f"{finding.fix}; --strict stops on this, unless you --allow {finding.name}"
    return finding.fix
