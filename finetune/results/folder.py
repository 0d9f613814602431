"""Which folder a job belongs in, and whether it may write there."""

import hashlib
import json
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune import terminal
from finetune.checks import Finding
from finetune.config import as_plain, config_text
from finetune.data.tokenizer import tokenizer_hash
from finetune.errors import InputError, full_disk_explained
from finetune.files import write_atomically
from finetune.results.record import FORMAT_VERSION, KILLED, LOCK, NAME, Run
from finetune.settings import flag
from finetune.training import ranks
from finetune.training.job import TrainingJob

LOCK_SECONDS = 0.5  # whoever reads a record holds the lock for a moment
LIBRARIES = ("finetune", "torch", "transformers", "datasets", "accelerate", "peft", "bitsandbytes")
# --set fields that suit the hardware or change what is shown, and so leave a run the same run.
INCIDENTAL = ("dataloader_", "ddp_", "report_to", "run_name", "project", "torch_empty_cache", "skip_memory")


def identity(job: TrainingJob) -> dict[str, Any]:
    """What decides the result. Settings at their defaults are left out, so that a new one changes no identity."""
    given = job.settings.given("result")
    fields = {f"--set {name}": value for name, value in given.pop("set", {}).items() if not name.startswith(INCIDENTAL)}
    contents = {
        "training data": job.data.train_input.hash,
        "validation data": job.data.valid_input and job.data.valid_input.hash,
        "test data": job.test and job.test.input.hash,
        "model": job.origin.identity(),
        "tokenizer": tokenizer_hash(job.tokenizer),
        "--peft-config": job.settings.peft_config and _digest(job.method.adapter),
    }
    named = {flag(name): value for name, value in given.items()}
    return as_plain({**named, **fields, **{name: value for name, value in contents.items() if value}})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "not given" if value is None else re.sub(r"([0-9a-f]{8})[0-9a-f]{8,}", r"\1", str(value))

    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [f"{name}: was {shown(before.get(name))}, now {shown(now.get(name))}" for name in names]


def _folder_for(job: TrainingJob, mine: dict[str, Any]) -> Path:
    if job.settings.output_dir:
        return Path(job.settings.output_dir).expanduser()
    path = Path(job.origin.given.name)
    name = path.parent.name if re.fullmatch(r"final|checkpoint-\d+", path.name) else path.name
    return Path("runs", re.sub(r"[^\w.-]+", "-", name) + "-" + _digest(mine)[:8])


@contextmanager
def claim(job: TrainingJob, findings: list[Finding], to_train: bool) -> Iterator[Run]:
    """Hold the job's folder, and record how the work inside ends. Only the first process holds it and writes."""
    mine = identity(job)
    first, *others = ranks.gather(mine)
    for changes in filter(None, (differences(first, other) for other in others)):
        problem = "\n  ".join(["the processes were given different jobs", *changes])
        raise ranks.shared(InputError(problem, "give every node the same command, files and model"))
    folder = _folder_for(job, mine)
    with ExitStack() as held:
        run = ranks.on_main(_take, folder, job, findings, mine, to_train, held)
        run.folder, run.writable = folder, run.writable and ranks.is_main()
        with ranks.together():
            if not (folder / NAME).is_file():
                raise InputError(f"{folder} is not there on every node", "give an --output-dir on a shared disk")
        try:
            with ranks.lost_peers_explained(), full_disk_explained(folder):
                yield run
        except BaseException as error:
            if to_train and ranks.reports(error):
                run.record_ending(error)
            raise


def _take(
    folder: Path, job: TrainingJob, findings: list[Finding], mine: dict[str, Any], to_train: bool, held: ExitStack
) -> Run:
    """The record of a run that has started changes only when it is to be trained further."""
    settings = job.settings
    restart = to_train and settings.restart and not ranks.restarted()
    if restart and (folder / NAME).is_file() and not any(each.stops(settings) for each in findings):
        _move_aside(folder)
    _require_ours(folder)
    try:
        held.enter_context(FileLock(folder / LOCK, timeout=LOCK_SECONDS))
        locked = True
    except Timeout:
        if to_train or not (folder / NAME).is_file():
            raise _in_use(folder) from None
        locked = False
    if locked:
        _sweep(folder)
        held.callback(_sweep, folder)
    run = Run.open(folder) if (folder / NAME).is_file() else None
    with full_disk_explained(folder):
        if run and (run.status != "previewed" or not locked):
            _require_same(run, mine)
            run.writable = to_train and not settings.dry_run
            if locked and run.status == "running":
                run.update(**KILLED)
            return run
        if not settings.output_dir:
            _mention_unfinished(folder, mine)
        run = Run(folder, {})
        run.update(**_description(job, mine, findings))
        write_atomically(folder / "config.yaml", config_text(settings, job.origin.given.revision))
    return run


def _sweep(folder: Path) -> None:
    """Whatever is half made has such a name, and a killed process cannot remove it."""
    for each in folder.glob(".*.partial"):
        if each.is_dir():
            shutil.rmtree(each, ignore_errors=True)
        else:
            each.unlink(missing_ok=True)


def _mention_unfinished(folder: Path, mine: dict[str, Any]) -> None:
    """An edit leads to a new folder, and whoever meant to resume should hear of it."""
    unfinished = []
    for path in sorted(folder.parent.glob(f"*-{'[0-9a-f]' * 8}/{NAME}")):
        with suppress(InputError, KeyError):
            run = Run.open(path.parent)
            if run.status not in ("previewed", "finished") and (changes := differences(run.record["identity"], mine)):
                unfinished.append((changes, run))
    if unfinished:
        changes, run = min(unfinished, key=lambda each: len(each[0]))
        lines = [f"this is a new run, beside {run.folder} ({run.status})", *changes]
        lines += ["to resume that one, undo the difference"] * (run.status != "running")
        terminal.complain("note", "\n  ".join(lines))


def _require_ours(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        foreign = not (folder / NAME).exists() and [each.name for each in folder.glob("[!.]*")]
        (folder / LOCK).touch()
    except OSError as error:
        raise InputError(
            f"{folder} cannot be the run's folder: {error.strerror}", "give another --output-dir"
        ) from None
    if foreign:
        (folder / LOCK).unlink()
        raise InputError(
            f"{folder} holds files that are not from a run, such as {min(foreign)}", "give a new or empty --output-dir"
        )


def _in_use(folder: Path) -> InputError:
    return InputError(f"another process is using {folder}", "wait for it or stop it, or give another --output-dir")


def _require_same(run: Run, mine: dict[str, Any]) -> None:
    if changes := differences(run.record["identity"], mine):
        raise InputError(
            "\n  ".join([f"{run.folder} holds another run ({run.status})", *changes]),
            "give another --output-dir, or `run --restart` to move that run aside",
        )


def _move_aside(folder: Path) -> None:
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    aside = next(path for n in count(1) if not (path := folder.with_name(f"{folder.name}.old-{n}")).exists())
    try:
        with FileLock(folder / LOCK, timeout=LOCK_SECONDS):
            started = Run.open(folder).status != "previewed"
    except Timeout:
        raise _in_use(folder) from None
    if started:
        folder.rename(aside)
        terminal.say(f"The earlier run is now in {aside}")


def _description(job: TrainingJob, mine: dict[str, Any], findings: list[Finding]) -> dict[str, Any]:
    data, base = job.data, job.origin.base
    counts = {
        name: {"examples": len(each), "tokens": each.lengths.sum(), "trained_tokens": each.trained_lengths.sum()}
        for name, each in (("train", data.train), ("valid", data.valid))
    }
    for name, source in (("train", data.train_input), ("valid", data.valid_input)):
        counts[name] |= {"hash": source and source.hash, "input": source and asdict(source)}
    objective = {key: value for key, value in (job.method.adapter or {}).items() if key == "mse_weight"}
    installed = {each.name: each.version for name in LIBRARIES for each in metadata.distributions(name=name)}
    return as_plain(
        {
            "format_version": FORMAT_VERSION,
            "status": "previewed",
            "identity": mine,
            "model": {"name": base.name, "revision": base.revision, "method": job.method.name} | objective,
            "data": counts,
            "format": asdict(data.format),
            "plan": {**asdict(job.plan), "learning_rate": job.learning_rate},
            "findings": [asdict(each) for each in findings],
            "versions": {"python": platform.python_version(), **installed},
        }
    )
