"""Tokenized examples, kept in Arrow so that data larger than memory works."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from datasets import Dataset

IGNORED = -100

# One row a part. A conversation whose template needs a part for each turn is one example of several
# parts; each window of a long text is an example of its own.
SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "part": pa.int32(),  # 0 for a whole row, else the turn or window, from 1
        "starts_example": pa.bool_(),
        "input_ids": pa.list_(pa.int32()),
        "trained": pa.list_(pa.bool_()),
        "length": pa.int32(),
        "trained_length": pa.int32(),
        # For the checks, on the first part of each row of the file and null on the others:
        "key": pa.uint64(),  # a hash of the whole normalised row; equal rows have equal keys
        "context": pa.string(),  # the user's text that is not a reply, joined by newlines; "" for plain text
        "answers": pa.list_(pa.string()),  # plain text, the completion, or each trained reply
        "reasoning": pa.list_(pa.string()),  # of those replies that have any
    }
)


@dataclass(frozen=True, slots=True)
class Encoded:
    """One sequence as the model sees it. The first token has nothing before it, and is never trained."""

    source: str
    part: int
    input_ids: np.ndarray
    trained: np.ndarray

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def labels(self) -> np.ndarray:
        return np.where(self.trained, self.input_ids, IGNORED)


class EncodedSet:
    """The training or the validation examples. Its length counts examples; the arrays count parts."""

    def __init__(self, dataset: Dataset) -> None:
        """`dataset` has the columns of SCHEMA, and no indices mapping."""
        self.dataset = dataset
        self.table: pa.Table = dataset.data.table

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def offsets(self) -> np.ndarray:
        """Example `i` is the parts from `offsets[i]` up to `offsets[i + 1]`."""
        return np.append(np.flatnonzero(self.table["starts_example"].to_numpy()), self.table.num_rows)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.table["length"].to_numpy().astype(np.int64)

    @cached_property
    def trained_lengths(self) -> np.ndarray:
        return self.table["trained_length"].to_numpy().astype(np.int64)

    def parts_of(self, examples: np.ndarray) -> np.ndarray:
        """The indices of these examples' parts, in the examples' order."""
        starts = self.offsets[examples]
        counts = self.offsets[examples + 1] - starts
        return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def ids(self, index: int) -> np.ndarray:
        return self.dataset.data.fast_slice(int(index), 1)["input_ids"][0].values.to_numpy()

    def part(self, index: int) -> Encoded:
        row = self.dataset.data.fast_slice(int(index), 1)
        return Encoded(
            row["source"][0].as_py(),
            row["part"][0].as_py(),
            row["input_ids"][0].values.to_numpy(),
            row["trained"][0].values.to_numpy(zero_copy_only=False),
        )
