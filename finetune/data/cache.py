"""Folders of finished work, named by a hash of everything that went into it."""

import json
import shutil
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import xxhash
from filelock import FileLock

from finetune.errors import Failure, first_line

_SIZES = "sizes.json"


def cached(inputs: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for these inputs. It appears whole or not at all, and is built once."""
    key = xxhash.xxh3_128_hexdigest(json.dumps([inputs, _code()], sort_keys=True, default=str).encode())
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "finetune" / key
    if _is_whole(folder):
        return folder
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                for leftover in (partial, folder):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
                    (partial / _SIZES).write_text(json.dumps(sizes))
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise Failure(
            f"the prepared data cannot be written to {folder.parent}: {first_line(error)}",
            "free some space there, or set HF_DATASETS_CACHE to another folder",
        ) from None
    return folder


def _is_whole(folder: Path) -> bool:
    """False also after a power cut or a clean-up has left only some of the files."""
    try:
        sizes = json.loads((folder / _SIZES).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


@cache
def _code() -> list[str]:
    """A change to the preparing code, or to the libraries that tokenize and render, makes old work stale."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return [xxhash.xxh3_128_hexdigest(sources), *map(version, ("transformers", "tokenizers", "datasets", "jinja2"))]
