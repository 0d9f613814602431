"""run.json: what a run is, and how it went."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.errors import InputError, first_line
from finetune.files import read_json, write_json

FORMAT_VERSION = 1
NAME = "run.json"
# The encoded validation examples: a finished run can be scored without its data files.
VALIDATION = "validation.arrow"


@dataclass
class Run:
    """A run folder, and the contents of its run.json."""

    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / NAME
        try:
            record = read_json(path)
            version = int(record["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is not the record of a run: {first_line(error)}", "give another folder, or move this one away"
            ) from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later release of finetune", "upgrade finetune")
        return cls(folder, record)

    @property
    def status(self) -> str:
        return self.record["status"]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.record.get("metrics", {})

    @property
    def final(self) -> Path:
        return self.folder / "final"

    def update(self, **values: Any) -> None:
        self.record |= values
        write_json(self.folder / NAME, self.record)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Record how the work inside ends, if it ends badly."""
        self.update(status="running", error=None)
        try:
            yield
        except KeyboardInterrupt:
            self.update(status="interrupted")
            raise
        except Exception as error:
            self.update(status="failed", error=str(error) or type(error).__name__)
            raise
