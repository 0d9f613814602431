"""What an evaluation leaves for the report, beyond its figures. It is kept with that step's checkpoint."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

BASE = "base_evaluation.npz"  # the one before step 1, which has no checkpoint
IN_A_CHECKPOINT = "evaluation.state"


@dataclass(frozen=True)
class Evaluation:
    losses: np.ndarray  # of every trained validation token, in the order of the examples
    samples: list[dict[str, Any]]

    def save(self, folder: Path, step: int) -> None:
        with _path(folder, step).open("wb") as file:
            np.savez(file, losses=self.losses, samples=np.array(json.dumps(self.samples).encode()))

    @classmethod
    def load(cls, folder: Path, step: int) -> "Evaluation | None":
        """None if the file is gone or damaged, which is no reason to lose a run."""
        try:
            with _path(folder, step).open("rb") as file, np.load(file) as saved:
                return cls(saved["losses"], json.loads(saved["samples"].item()))
        except (OSError, ValueError, EOFError, KeyError, BadZipFile):
            return None


def _path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}" / IN_A_CHECKPOINT if step else folder / BASE


def before_and_after(before: Evaluation | None, after: Evaluation | None) -> list[dict[str, Any]]:
    """The samples that both have: --samples may change when a run resumes."""
    earlier = {each["example"]: each for each in before.samples} if before else {}
    later = after.samples if after else []
    return [each | {"before": earlier[each["example"]]} for each in later if each["example"] in earlier]
