"""run.json: what a run is, and how it went."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune.errors import InputError, first_line
from finetune.files import read_json, write_json

FORMAT_VERSION = 1
NAME = "run.json"
LOCK = ".lock"
# Space that is given back when the run ends, so that run.json can say how, even on a full disk.
RESERVE = ".reserve.partial"
KILLED = {"status": "interrupted", "error": "the process was killed before it could save"}
# The encoded validation examples: a finished run can be scored without its data files.
VALIDATION = "validation.arrow"
REPORT = "report.html"


def ending(error: BaseException) -> dict[str, Any]:
    if isinstance(error, KeyboardInterrupt):
        return {"status": "interrupted", "error": None}
    return {"status": "failed", "error": str(error) or type(error).__name__}


@dataclass
class Run:
    """A run folder, and the contents of its run.json."""

    folder: Path
    record: dict[str, Any]
    writable: bool = field(default=True, repr=False, compare=False)  # if not, updates stay in memory

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / NAME
        try:
            record = read_json(path)
            version, status = int(record["format_version"]), record["status"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is not the record of a run: {first_line(error)}", "give another folder, or move this one away"
            ) from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later release of finetune", "upgrade finetune")
        if status == "running":
            # A live run holds the lock, and the system frees it however the process ends.
            with suppress(Timeout, OSError), FileLock(folder / LOCK, blocking=False):
                record = read_json(path)  # it may have ended just now
                record |= KILLED if record["status"] == "running" else {}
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
        if self.writable:
            write_json(self.folder / NAME, self.record)

    def start(self) -> None:
        if self.writable:
            (self.folder / RESERVE).write_bytes(os.urandom(2 * (self.folder / NAME).stat().st_size + 2**16))
        self.update(status="running", error=None)

    def record_ending(self, error: BaseException) -> None:
        """Of a run that is running. Among several processes, the first to fail knows the cause, and its word stands."""
        with suppress(OSError):  # the error at hand matters more, and the free lock will tell that the run is over
            (self.folder / RESERVE).unlink(missing_ok=True)
            if (record := read_json(self.folder / NAME))["status"] == "running":
                self.record = record | ending(error)
                write_json(self.folder / NAME, self.record)
