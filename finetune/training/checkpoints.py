"""Checkpoints count only once they are sealed, because the Trainer writes them in place."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import xxhash

from finetune import terminal
from finetune.data.tokenize import save_tokenizer
from finetune.files import read_json, write_json
from finetune.model.forward import Model
from finetune.model.saved import copy_processors, describe
from finetune.training.job import TrainingJob

SEAL = "complete.json"
# What only resuming needs. Everything else in a checkpoint is the model, and goes to final/.
TRAINING_STATE = (
    "optimizer*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
    "trainer_state.json",
    "training_args.bin",
    "*.state",
    SEAL,
)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    eval_loss: float | None  # None for one taken by the clock or on a signal
    witness: list[float]  # the losses of a few fixed tokens: weights that are loaded back must give them again
    files: dict[str, str]  # by name, the hash
    suspect: bool = False  # taken while the loss was far above where it began
    merit: float = 0.0  # its accuracy, with --best-by metric; the eval loss then breaks ties

    def path(self, folder: Path) -> Path:
        return folder / f"checkpoint-{self.step}"


def _hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def flush(path: Path) -> list[Path]:
    files = sorted(each for each in path.rglob("*") if each.is_file() and each.name != SEAL)
    for each in files:
        with each.open("rb+") as file:
            os.fsync(file.fileno())
    return files


def flush_and_hash(path: Path) -> dict[str, str]:
    return {each.relative_to(path).as_posix(): _hash(each) for each in flush(path)}


def save_companions(job: TrainingJob, model: Model, path: Path) -> None:
    """What weights need beside them to be used as they were trained."""
    save_tokenizer(job.tokenizer, job.data.format, path)
    if job.method.writes_text:
        model.generation_config.save_pretrained(path)
    describe(path, job.data.format, job.settings, job.origin.base, job.method.four_bit)
    copy_processors(job.origin, path)


def seal(folder: Path, checkpoint: Checkpoint) -> None:
    path = checkpoint.path(folder)
    write_json(path / SEAL, asdict(replace(checkpoint, files=flush_and_hash(path))))
    if os.name == "posix":  # the names must outlast a power cut too, before an older checkpoint goes
        for each in (path, folder):
            descriptor = os.open(each, os.O_RDONLY)
            with suppress(OSError):  # not every file system can
                os.fsync(descriptor)
            os.close(descriptor)


def _folders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name))


def sealed(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = []
    for each in _folders(folder):
        with suppress(FileNotFoundError, ValueError, TypeError):
            if (checkpoint := Checkpoint(**read_json(each / SEAL))).path(folder) == each:
                found.append(checkpoint)
    return sorted(found, key=lambda each: each.step)


def best(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [each for each in checkpoints if each.eval_loss is not None]
    return min(scored, key=lambda each: (-each.merit, each.eval_loss or 0.0), default=None)


def last_good(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    return next((each for each in reversed(checkpoints) if not each.suspect), None)


def prune(folder: Path) -> None:
    """Keep the best and the newest; and while the loss looks wrong, the newest from before that."""
    checkpoints = sealed(folder)
    for each in checkpoints[:-1]:
        if each not in (best(checkpoints), last_good(checkpoints)):
            path = each.path(folder)
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.partial")))


def remove_unsealed(folder: Path) -> list[Path]:
    unsealed = [each for each in _folders(folder) if not (each / SEAL).exists()]
    for each in unsealed:
        shutil.rmtree(each, ignore_errors=True)
    return unsealed


def _set_aside(path: Path, file: str) -> None:
    aside = path.with_name(f"damaged-{path.name}")
    terminal.complain("warning", f"{path} is damaged ({file}), and is passed over: it is now {aside.name}")
    shutil.rmtree(aside, ignore_errors=True)
    path.rename(aside)


def _passes(folder: Path, checkpoint: Checkpoint, unneeded: tuple[str, ...] = ()) -> bool:
    """Whether its files are as they were sealed. If not, it is moved aside."""
    path = checkpoint.path(folder)
    for name, hash in checkpoint.files.items():
        needed = not any(fnmatch(name, each) for each in unneeded)
        if needed and not ((path / name).is_file() and _hash(path / name) == hash):
            _set_aside(path, name)
            return False
    return True


def newest_intact(folder: Path) -> Checkpoint | None:
    """Where to resume from. Unfinished checkpoints are removed; damaged ones are moved aside."""
    for path in remove_unsealed(folder):
        terminal.complain("warning", f"{path} was not written to the end, and is passed over")
    checkpoints = sealed(folder)
    for path in sorted(set(_folders(folder)) - {each.path(folder) for each in checkpoints}):
        _set_aside(path, SEAL)
    newest = next((each for each in reversed(checkpoints) if _passes(folder, each)), None)
    # A damaged best would otherwise crowd out every later checkpoint that could stand in for it.
    if best(sealed(folder)) != newest:
        best_intact(folder)
    return newest


def best_intact(folder: Path) -> Checkpoint | None:
    """Only its model needs to be whole."""
    while (found := best(sealed(folder))) and not _passes(folder, found, TRAINING_STATE):
        pass
    return found


def forget(folder: Path, checkpoint: Checkpoint, name: str) -> None:
    """Take a file out of a checkpoint, and leave it sealed."""
    path, files = checkpoint.path(folder), {key: hash for key, hash in checkpoint.files.items() if key != name}
    if files != checkpoint.files:
        write_json(path / SEAL, asdict(replace(checkpoint, files=files)))
    (path / name).unlink(missing_ok=True)


def copy_model(checkpoint: Path, to: Path) -> None:
    """Weight files are hard links where the file system has them, so they take no time or space."""

    def link_or_copy(source: str, target: str) -> None:
        if source.endswith(".safetensors"):
            try:
                return os.link(source, target)
            except OSError:
                pass
        shutil.copy2(source, target)

    shutil.copytree(checkpoint, to, ignore=shutil.ignore_patterns(*TRAINING_STATE), copy_function=link_or_copy)
