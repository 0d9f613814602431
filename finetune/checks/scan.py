"""Passes over the Arrow columns of all the data, a slice at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from finetune.checks.finding import ROWS_KEPT, Row, row
from finetune.data.encoded import EncodedSet
from finetune.job import Job

SLICE_ROWS = 4096
ALL_TEXT = ("context", "answers", "reasoning")


def slices(data: EncodedSet) -> Iterator[tuple[int, pa.Table]]:
    """Views of the columns that the checks read, each with the index of its first part."""
    table = data.table.select(["source", "key", "context", "answers", "reasoning"])
    for start in range(0, table.num_rows, SLICE_ROWS):
        yield start, table.slice(start, SLICE_ROWS)


def texts(table: pa.Table, column: str) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Every text in one of ALL_TEXT, and the index of the row that each is in."""
    if column == "context":
        return table[column], np.arange(table.num_rows)
    counts = pc.list_value_length(table[column]).fill_null(0).to_numpy()
    return pc.list_flatten(table[column]), np.repeat(np.arange(table.num_rows), counts)


def answers(job: Job) -> Iterator[pa.ChunkedArray]:
    """The answers of the training data."""
    return (texts(table, "answers")[0] for _, table in slices(job.data.train))


def matches(pattern: str) -> Callable[[pa.ChunkedArray], pa.ChunkedArray]:
    """A sieve from an RE2 pattern, which takes linear time on any text."""
    return lambda column: pc.match_substring_regex(column, pattern)


def search(
    job: Job,
    columns: Iterable[str],
    sieve: Callable[[pa.ChunkedArray], pa.ChunkedArray],
    describe: Callable[[str], str | None],
) -> tuple[int, list[Row]]:
    """Count the rows with a text that passes the vectorised sieve and that `describe` then has a detail for."""
    count, rows = 0, list[Row]()
    for data in (job.data.train, job.data.valid):
        for _, table in slices(data):
            details: dict[int, str] = {}
            for column in columns:
                values, owners = texts(table, column)
                passed = sieve(values).fill_null(False)
                for owner, text in zip(
                    owners[passed.to_numpy()].tolist(), values.filter(passed).to_pylist(), strict=True
                ):
                    if owner not in details and (detail := describe(text)) is not None:
                        details[owner] = detail
            count += len(details)
            first = sorted(details)[: ROWS_KEPT - len(rows)]
            rows += [row(table["source"][owner].as_py(), details[owner]) for owner in first]
    return count, rows


def keys(data: EncodedSet) -> tuple[np.ndarray, np.ndarray]:
    """The key of each row of the file, and the index of its first part."""
    column = data.table["key"]
    return column.drop_null().to_numpy(), np.flatnonzero(column.is_valid().to_numpy())


def source(data: EncodedSet, index: int) -> str:
    return data.table["source"][int(index)].as_py()


def quoted(text: str, length: int = 40) -> str:
    return '"' + text[:length].replace("\n", "\\n") + ('…"' if len(text) > length else '"')
