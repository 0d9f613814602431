"""Data that comes with typed columns: Parquet files, Hub data sets and Datasets."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from datasets import Dataset, IterableDataset
from datasets.data_files import DataFilesList

from finetune.data.rows import Row
from finetune.errors import InputError, first_line
from finetune.settings import Settings

VALIDATION_SPLITS = ("validation", "valid", "dev", "test")


def stream(loader: Callable[..., IterableDataset], path: Path, **options: Any) -> IterableDataset:
    """A file through one of the loaders of `datasets`. Its cache, which trusts modification times, plays no part."""
    if "::" in str(path.absolute()):
        raise InputError(f"{path} has :: in its path, which `datasets` reads as a chain of URLs", "rename it")
    files = DataFilesList([str(path.absolute())], origin_metadata=[()])  # a plain string would be a glob pattern
    with tempfile.TemporaryDirectory() as locks:  # the loader leaves a lock file behind for each file
        return loader(files, cache_dir=locks, **options)


def from_hub(name: str, settings: Settings, role: str) -> tuple[str, Dataset]:
    """The split that this flag means, and its rows."""
    try:
        with _quiet():
            splits = datasets.load_dataset(name, settings.subset)
    except Exception as error:  # the Hub, the network and every file format each raise their own
        raise InputError(
            f"{name} is no file or folder in {Path.cwd()}, and did not load as a Hub data set: "
            + " ".join(str(error).split())[:500],
            "for a file, check the path and its ending; for a Hub data set, check the name and --subset, "
            "and run `hf auth login` if it is private or gated",
        ) from None
    wanted = (settings.split or "train",) if role == "train" else VALIDATION_SPLITS
    for split in wanted:
        if split in splits and (role == "train" or split != settings.split):
            return split, splits[split]
    raise InputError(
        f"{name} has no {wanted[0]} split for --{role}; it has {', '.join(splits)}",
        "choose one with --split" if role == "train" else "leave out --valid to hold out a share of the training data",
    )


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def from_disk(folder: Path) -> Dataset:
    with _readable(folder), _quiet():
        saved = datasets.load_from_disk(str(folder))
    if not isinstance(saved, Dataset):
        raise InputError(f"{folder} holds the splits {', '.join(saved)}", f"name one: {folder / next(iter(saved))}")
    return saved


def parquet_rows(path: Path) -> int:
    with _readable(path):
        return pq.read_metadata(path).num_rows


def content_hash(dataset: Dataset) -> str:
    """Of the values: a Dataset's own fingerprint also depends on how it was made, and may be random."""
    digest = xxhash.xxh3_128()
    for batch in _as_python(dataset).iter(1000):
        digest.update(repr(batch).encode())
    return digest.hexdigest()


def read_parquet(path: Path) -> Iterator[Row]:
    with _readable(path):
        if parquet_rows(path):
            yield from read_dataset(stream(IterableDataset.from_parquet, path, batch_size=1000))


def read_dataset(dataset: Dataset | IterableDataset) -> Iterator[Row]:
    features, number = dataset.features or {}, 0
    for batch in _as_python(dataset).iter(1000):
        columns = [[_without_padding(value, features.get(name)) for value in batch[name]] for name in batch]
        for values in zip(*columns, strict=True):
            number += 1
            yield Row(number, dict(zip(batch, values, strict=True)))


def _as_python(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    if isinstance(dataset, Dataset):
        if dataset.format["type"] == "custom":  # with_transform: the rows are what the transform gives
            return dataset
        dataset = dataset.with_format(None)
    for name, feature in (dataset.features or {}).items():
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video):
            dataset = dataset.cast_column(name, dataclasses.replace(feature, decode=False))
    return dataset


def _without_padding(value: Any, feature: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls: one tool's arguments another's."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _without_padding(item, feature.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_padding(item, getattr(feature, "feature", None)) for item in value]
    return value


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read: {first_line(error)}", "check that it is whole, and of the type that its name says"
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
