"""What --train or --valid points to: files, a folder, a Hub data set or a Dataset, and a hash of its content."""

import difflib
import gzip
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, cast

import xxhash
from datasets import Dataset

from finetune.data import arrow
from finetune.errors import InputError, first_line
from finetune.settings import Data, Settings
from finetune.terminal import plural

Kind = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "dataset"]
KINDS: dict[str, Kind] = {
    ".txt": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
# A line is read whole before it can be measured, so a far longer one than any row stops the whole file.
MAX_LINE_BYTES = 100_000_000
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")
_USUAL_FOLDER = re.compile(r"(my|raw|train|training)?[_-]?(data|datasets?|corpus|files|inputs?|texts?)", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.\w+", re.IGNORECASE)
_FOR_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_NOT_FOR_TRAINING = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    """One file, or one Dataset."""

    label: str  # what stands before the line number in a row's source
    kind: Kind
    content: "Path | Dataset"
    hash: str
    size: int  # lines or rows, for the progress bar


@dataclass(frozen=True)
class Source:
    name: str
    files: list[File]
    from_hub: bool = False

    @property
    def hash(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr([(file.kind, file.hash) for file in self.files]).encode())


def find_sources(settings: Settings) -> tuple[Source, Source | None]:
    """The training data, and the validation data unless it is to be held out."""
    valid, named = settings.valid, _paths(settings.train)
    if valid is None and [path.name for path in named] == ["train.txt"] and named[0].with_name("valid.txt").exists():
        valid = named[0].with_name("valid.txt")
    if valid is None:
        return find_source(settings.train, settings, "train"), None
    return find_source(settings.train, settings, "train", valid), find_source(valid, settings, "valid", settings.train)


def find_source(data: Data, settings: Settings, role: str, other: "Data | None" = None) -> Source:
    """`role` is the flag's name, train or valid; `other` is what the other flag names."""
    if isinstance(data, Dataset):
        return _of_dataset(f"{role} dataset", data)
    if not isinstance(data, str | os.PathLike | list | tuple) or not data:
        raise InputError(
            f"--{role} got {'nothing' if isinstance(data, Sequence) else type(data).__name__} to read",
            "give files, a folder, a Hub name or one datasets.Dataset, such as data['train']",
        )
    named, others = _paths(data), _paths(other)
    if len(named) == 1 and _names_hub_data(data if isinstance(data, str | os.PathLike) else data[0]):
        split, dataset = arrow.from_hub(named[0].as_posix(), settings, role)
        return _of_dataset(f"{named[0].as_posix()}[{split}]", dataset, from_hub=True)
    if len(named) == 1 and arrow.is_saved_dataset(named[0]):
        return _of_dataset(named[0].as_posix(), arrow.from_disk(named[0]))

    paths, ignored = [], 0
    for path in named:
        if path.is_dir():
            found, unknown = _in_folder(path, role, others)
            paths += found
            ignored += unknown
        else:
            paths.append(_existing(path, role))
    labels = _labels(paths, others)
    name = ", ".join(f"{path.as_posix()}/" if path.is_dir() else path.as_posix() for path in named[:3])
    if paths != named or len(named) > 3:
        left = f"; {plural(ignored, 'other')} ignored" if ignored else ""
        name += f"{', ...' if len(named) > 3 else ''} ({plural(len(paths), 'file')}{left})"
    return Source(name, [_of_path(path, label) for path, label in zip(paths, labels, strict=True)])


def require_unchanged(source: Source) -> None:
    """Call after reading: what was read is kept under the hash that the files had before."""
    for file in source.files:
        if isinstance(file.content, Path) and _of_path(file.content, file.label) != file:
            raise InputError(
                f"{file.label} changed while it was being read", "let whatever writes it finish, and try again"
            )


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if is_gzip(path) else path.open("rb")


def _paths(data: "Data | None") -> list[Path]:
    names = data if isinstance(data, list | tuple) else [data]
    # Path.expanduser raises on a name such as ~$data.csv.
    return [Path(os.path.expanduser(name)) for name in names if isinstance(name, str | os.PathLike)]  # noqa: PTH111


def _kind(path: Path) -> Kind | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _names_hub_data(name: object) -> bool:
    """Anything that could be a mistyped path stays on this machine."""
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        return False
    path = Path(name)
    return not (path.parent.exists() or _USUAL_FOLDER.fullmatch(path.parent.name) or path.suffix[1:2].isalpha())


def _existing(path: Path, role: str) -> Path:
    if not path.exists():
        beside = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        close = difflib.get_close_matches(path.name, beside, n=1, cutoff=0.7)
        raise InputError(
            f"{path} does not exist" + ("" if path.is_absolute() else f" in {Path.cwd()}"),
            f"did you mean --{role} {path.with_name(close[0])}?"
            if close
            else f"name your data with --{role}: files, a folder, or a Hub data set as OWNER/NAME",
        )
    if not path.is_file():
        raise InputError(f"{path} is not a regular file, and the data is read more than once", "save it to a file")
    return path


def _in_folder(folder: Path, role: str, others: list[Path]) -> tuple[list[Path], int]:
    """The data files under a folder, less those that the other flag names in it, and the number of other files."""
    taken = {path.resolve() for path in others} - {folder.resolve(), *folder.resolve().parents}
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
        and not path.is_dir()
        and not (taken and taken.intersection([path.resolve(), *path.resolve().parents]))
    ]
    found = [_existing(path, role) for path in visible if _kind(path) and not _ABOUT_THE_DATA.fullmatch(path.name)]
    if not found:
        raise InputError(f"{folder} holds no data file for --{role}", f"the types that are read: {', '.join(KINDS)}")
    names = [path.relative_to(folder).as_posix() for path in found]
    training = next((name for name in names if _FOR_TRAINING.search(name)), None)
    held = next((name for name in names if _NOT_FOR_TRAINING.search(name) and not _FOR_TRAINING.search(name)), None)
    if training and held:
        raise InputError(
            f"{folder} holds both {training} and {held}, and --{role} would mix them",
            f"name the files: --train {folder / training} --valid {folder / held}",
        )
    return found, len(visible) - len(found)


def _labels(paths: list[Path], others: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell all the files apart."""
    ends = {path: path.absolute().parts for path in [*paths, *others]}
    depth = 1
    while len({parts[-depth:] for parts in ends.values()}) < len(set(ends.values())):
        depth += 1
    # A name that is not valid Unicode could not be stored in Arrow.
    return [Path(*ends[path][-depth:]).as_posix().encode(errors="backslashreplace").decode() for path in paths]


def _of_dataset(name: str, dataset: Dataset, from_hub: bool = False) -> Source:
    return Source(name, [File(name, "dataset", dataset, arrow.content_hash(dataset), len(dataset))], from_hub)


def _of_path(path: Path, label: str) -> File:
    kind = _kind(path)
    if kind is None:
        raise InputError(
            f"{path} is not of a type that can be read",
            f"save or rename it as one of {', '.join(KINDS)}; a spreadsheet as CSV in UTF-8",
        )
    digest, lines, unbroken = xxhash.xxh3_128(), 1, 0
    try:
        with open_bytes(path) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
                breaks = chunk.count(b"\n") or chunk.count(b"\r")
                lines += breaks
                unbroken = 0 if breaks else unbroken + len(chunk)
                if unbroken > MAX_LINE_BYTES and kind not in ("json", "parquet"):
                    raise InputError(
                        f"{label}:{lines} is over the limit of {MAX_LINE_BYTES:,} bytes for a line",
                        "put each example on a line of its own; a JSON array belongs in a .json file",
                    )
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {first_line(error)}", "check that the file is whole and that you may read it"
        ) from None
    return File(label, kind, path, digest.hexdigest(), arrow.parquet_rows(path) if kind == "parquet" else lines)
