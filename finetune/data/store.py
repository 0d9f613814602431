"""Encoded examples on disk: written a batch at a time, and memory-mapped when read."""

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset

from finetune.data.encoded import SCHEMA, EncodedSet
from finetune.data.example import Example
from finetune.data.tokenize import Outcome

# What the hold-out needs to know of each part; small enough to keep for millions of them.
INDEX = np.dtype(
    [("row_hash", "u8"), ("example_hash", "u8"), ("starts_row", "?"), ("starts_example", "?"), ("length", "i4")]
)


def write(path: Path, batches: Iterable[list[tuple[Example, Outcome]]]) -> np.ndarray:
    """Write rows that each have at least one part, and give the INDEX of the parts."""
    indexes = []
    with _writer(path) as writer:
        for rows in batches:
            records, index = _to_arrow(rows)
            writer.write_batch(records)
            indexes.append(index)
    return np.concatenate(indexes)


def _to_arrow(rows: list[tuple[Example, Outcome]]) -> tuple[pa.RecordBatch, np.ndarray]:
    parts = [part for _, outcome in rows for part in outcome.parts]
    counts = np.array([len(outcome.parts) for _, outcome in rows])
    lengths = np.array([len(part.input_ids) for part in parts], np.int32)
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    ids = np.frombuffer(b"".join(array("i", part.input_ids) for part in parts), np.int32)
    trained = np.frombuffer(b"".join(bytes(part.trained) for part in parts), np.bool_)

    index = np.zeros(len(parts), INDEX)
    index["length"] = lengths
    index["starts_row"][np.cumsum(counts) - counts] = True
    index["starts_example"] = [part.starts_example for part in parts]
    index["row_hash"] = _hashes(ids, offsets, index["starts_row"])
    index["example_hash"] = _hashes(ids, offsets, index["starts_example"])

    row_of_part = np.repeat(np.arange(len(rows)), counts)
    first_parts_only = pa.array(row_of_part, mask=~index["starts_row"])
    contexts, answers, reasoning = zip(*(example.texts() for example, _ in rows), strict=True)
    keys = [xxhash.xxh3_64_intdigest(example.content().encode()) for example, _ in rows]
    columns = {
        "source": pa.array([example.source for example, _ in rows]).take(row_of_part),
        "part": [part.part for part in parts],
        "starts_example": index["starts_example"].copy(),
        "input_ids": pa.ListArray.from_arrays(offsets, ids),
        "trained": pa.ListArray.from_arrays(offsets, trained),
        "length": lengths,
        "trained_length": np.add.reduceat(trained, offsets[:-1], dtype=np.int32),
        "key": pa.array(keys, pa.uint64()).take(first_parts_only),
        "context": pa.array(contexts, pa.string()).take(first_parts_only),
        "answers": pa.array(answers, pa.list_(pa.string())).take(first_parts_only),
        "reasoning": pa.array(reasoning, pa.list_(pa.string())).take(first_parts_only),
    }
    return pa.RecordBatch.from_pydict(columns, schema=SCHEMA), index


def _hashes(ids: np.ndarray, offsets: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For each part, a hash of the tokens of the whole run of parts that it belongs to."""
    bounds = [*offsets[:-1][starts].tolist(), len(ids)]
    hashes = [xxhash.xxh3_64_intdigest(ids[start:end].data) for start, end in zip(bounds, bounds[1:], strict=False)]
    return np.array(hashes, np.uint64)[np.cumsum(starts) - 1]


def _writer(path: Path) -> pa.RecordBatchStreamWriter:
    return pa.ipc.new_stream(str(path), SCHEMA)


def divide(path: Path, held: np.ndarray, train: Path, valid: Path) -> None:
    """Copy the parts of one file to two, by a flag for each part."""
    with _writer(train) as kept, _writer(valid) as held_out:
        start = 0
        for batch in _batches(path):
            mask = held[start : start + len(batch)]
            start += len(batch)
            for target, chosen in ((kept, ~mask), (held_out, mask)):
                if chosen.any():
                    target.write_batch(batch.filter(chosen))


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    # Read, not mapped: pages of a mapping would count as this process's memory.
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def open_set(path: Path) -> EncodedSet:
    return EncodedSet(Dataset.from_file(str(path)))
