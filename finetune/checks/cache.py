"""Keeps the results of the checks that read all the data, beside the prepared data that they describe."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from xxhash import xxh3_64

from finetune.checks.finding import Check, Problem
from finetune.files import read_json, write_json
from finetune.job import Job


def detect(job: Job, checks: list[Check]) -> dict[str, Problem | None]:
    path = job.data.cache / f"checks-{_fingerprint(job)}.json"
    with suppress(OSError, ValueError):
        return {name: problem and Problem(**problem) for name, problem in read_json(path).items()}
    problems = {check.name: check.detect(job) for check in checks}
    # A full or read-only cache costs only the time to look again.
    with suppress(OSError):
        write_json(path, {name: problem and asdict(problem) for name, problem in problems.items()})
    return problems


def _fingerprint(job: Job) -> str:
    """The folder stands for the data and the tokenizer. This adds the split, and the code of the checks."""
    digest = xxh3_64(repr((job.settings.seed, job.settings.encoding)).encode())
    for module in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()
