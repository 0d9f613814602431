"""Checkpoints count only once they are sealed, because the Trainer writes them in place."""

import os
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from finetune import terminal
from finetune.data.tokenize import save_tokenizer
from finetune.files import read_json, write_json
from finetune.model.forward import Model
from finetune.model.origin import TRAINED_WITH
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

    def path(self, folder: Path) -> Path:
        return folder / f"checkpoint-{self.step}"


def _hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def flush_and_hash(path: Path) -> dict[str, str]:
    files = sorted(each for each in path.rglob("*") if each.is_file() and each.name != SEAL)
    for each in files:
        with each.open("rb+") as file:
            os.fsync(file.fileno())
    return {each.relative_to(path).as_posix(): _hash(each) for each in files}


def save_companions(job: TrainingJob, model: Model, path: Path) -> None:
    """What weights need beside them to be used as they were trained."""
    save_tokenizer(job.tokenizer, job.data.format, path)
    model.generation_config.save_pretrained(path)
    write_json(path / TRAINED_WITH, {"format": asdict(job.data.format), "four_bit": job.method.four_bit})
    if job.origin.config.get_text_config() is not job.origin.config:
        for name in ("processor_config.json", "preprocessor_config.json"):
            if found := job.origin.base.file(name):
                shutil.copyfile(found, path / name)


def seal(path: Path, step: int, eval_loss: float | None, witness: list[float]) -> None:
    write_json(path / SEAL, asdict(Checkpoint(step, eval_loss, witness, flush_and_hash(path))))


def _folders(folder: Path) -> list[Path]:
    return [each for each in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name)]


def sealed(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = []
    for each in _folders(folder):
        try:
            found.append(Checkpoint(**read_json(each / SEAL)))
        except (FileNotFoundError, ValueError, TypeError):
            continue
    return sorted(found, key=lambda each: each.step)


def best(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [each for each in checkpoints if each.eval_loss is not None]
    return min(scored, key=lambda each: each.eval_loss or 0.0, default=None)


def prune(folder: Path) -> None:
    """Keep the best and the newest."""
    checkpoints = sealed(folder)
    for each in checkpoints[:-1]:
        if each is not best(checkpoints):
            (each.path(folder) / SEAL).unlink()
            shutil.rmtree(each.path(folder))


def newest_intact(folder: Path) -> Checkpoint | None:
    """Where to resume from. Unfinished checkpoints are removed; damaged ones are moved aside."""
    checkpoints = sealed(folder)
    for path in set(_folders(folder)) - {each.path(folder) for each in checkpoints}:
        terminal.complain("warning", f"{path} was not written to the end, and is passed over")
        shutil.rmtree(path)
    intact = None
    for each in checkpoints:
        path = each.path(folder)
        damaged = [
            name for name, hash in each.files.items() if not (path / name).is_file() or _hash(path / name) != hash
        ]
        if damaged:
            aside = path.with_name(f"damaged-{path.name}")
            terminal.complain(
                "warning", f"{path} is damaged ({damaged[0]}), and is passed over: it is now {aside.name}"
            )
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
        else:
            intact = each
    return intact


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
