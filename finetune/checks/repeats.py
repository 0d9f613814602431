"""Problems between rows: the same row twice, or the same prompt with another answer."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from finetune.checks import scan
from finetune.checks.finding import ROWS_KEPT, Problem, Row, check, counted, row
from finetune.data.encoded import EncodedSet
from finetune.job import Job

SHORT_ANSWER_CHARACTERS = 60
SHORT_PARAGRAPH_TOKENS = 32
_FINAL_NUMBER = re.compile(r"(?:####|=|\bis|\\boxed\{|[Aa]nswer:)\s*\$?(-?\d[\d,]*(?:\.\d+)?)[\s.$}]*$")


@check("warning", cached=True, symptom_of="running-text")
def duplicates(job: Job) -> Problem | None:
    """A row is the same as an earlier one in the same data, so it counts several times and is sooner memorised.
    With `--sample-by paragraph`, short paragraphs do not count: headings and brief replies recur in any book."""
    count, rows = 0, list[Row]()
    for data in (job.data.train, job.data.valid):
        keys, parts = scan.keys(data)
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        copies = np.flatnonzero(firsts[groups] != np.arange(len(keys)))
        if job.settings.sample_by == "paragraph":
            copies = copies[data.lengths[parts[copies]] > SHORT_PARAGRAPH_TOKENS]
        count += len(copies)
        rows += [
            row(scan.source(data, parts[copy]), f"same as {scan.source(data, parts[firsts[groups[copy]]])}")
            for copy in copies[: ROWS_KEPT - len(rows)]
        ]
    if not count:
        return None
    message = counted(count, "row repeats an earlier row", "rows repeat an earlier row")
    return Problem(count, message, "remove the copies, unless they are meant to give those rows more weight", rows)


@check("warning", cached=True, symptom_of="running-text")
def valid_in_train(job: Job) -> Problem | None:
    """A row of `--valid` is also a training row. Eval loss then rewards memorising, and picks a checkpoint that has
    overfitted. Rows that are held out automatically never repeat a training row."""
    train, valid = job.data.train, job.data.valid
    (train_keys, train_parts), (valid_keys, valid_parts) = scan.keys(train), scan.keys(valid)
    shared, in_train, _ = np.intersect1d(train_keys, valid_keys, return_indices=True)
    leaked = np.flatnonzero(np.isin(valid_keys, shared))
    if not len(leaked):
        return None
    twins = train_parts[in_train[np.searchsorted(shared, valid_keys[leaked[:ROWS_KEPT]])]]
    rows = [
        row(scan.source(valid, part), f"same as {scan.source(train, twin)}")
        for part, twin in zip(valid_parts[leaked[:ROWS_KEPT]], twins, strict=True)
    ]
    message = counted(
        len(leaked), f"of {len(valid_keys):,} validation rows is", f"of {len(valid_keys):,} validation rows are"
    )
    fix = "remove them from one of the two"
    return Problem(len(leaked), f"{message} also trained on, so eval loss will look too good", fix, rows)


@check("warning", cached=True)
def conflicting_answers(job: Job) -> Problem | None:
    """One prompt has answers that cannot both be right: different labels or short answers, or worked solutions that
    end in different numbers. Longer free-form answers may differ. Case, spacing and a last full stop do not count."""
    count, rows = 0, list[Row]()
    for data in (job.data.train, job.data.valid):
        parts, prompts, verdicts = _verdicts_of_repeated_prompts(data)
        _, firsts, groups = np.unique(prompts, return_index=True, return_inverse=True)
        dissenters = np.flatnonzero(verdicts != verdicts[firsts[groups]])
        conflicts, first_dissenters = np.unique(groups[dissenters], return_index=True)
        count += len(conflicts)
        for dissenter in np.sort(dissenters[first_dissenters])[: ROWS_KEPT - len(rows)]:
            one, other = int(parts[firsts[groups[dissenter]]]), int(parts[dissenter])
            says = [scan.quoted(_verdict(data.table["answers"][each][0].as_py())) for each in (other, one)]
            rows.append(row(scan.source(data, other), f"{says[0]}, but {says[1]} at {scan.source(data, one)}"))
    if not count:
        return None
    message = counted(count, "prompt has conflicting answers", "prompts have conflicting answers")
    return Problem(count, message, "keep the right answer, or put what tells the rows apart into the prompt", rows)


def _verdict(answer: str) -> str:
    """What an answer comes down to, or "" for one that is free-form."""
    if number := _FINAL_NUMBER.search(answer[-SHORT_ANSWER_CHARACTERS:]):
        return number[1].replace(",", "")
    return answer.strip() if len(answer) <= SHORT_ANSWER_CHARACTERS else ""


def _single_turns(data: EncodedSet) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """The rows with a prompt and one answer, and their indices."""
    for start, table in scan.slices(data):
        single = pc.and_(pc.equal(pc.list_value_length(table["answers"]), 1), pc.not_equal(table["context"], ""))
        single = single.fill_null(False)
        yield start + np.flatnonzero(single.to_numpy()), table.filter(single)


def _verdicts_of_repeated_prompts(data: EncodedSet) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices, prompt hashes and verdict hashes. Answers are read only where a prompt comes more than once."""
    prompts = np.zeros(data.table.num_rows, np.uint64)
    for indices, table in _single_turns(data):
        prompts[indices] = _hashes(table["context"].cast(pa.binary()).to_pylist())
    _, groups, counts = np.unique(prompts, return_inverse=True, return_counts=True)
    repeated = (counts[groups] > 1) & (prompts != 0)
    verdicts = np.zeros_like(prompts)
    for start, table in scan.slices(data):
        if len(indices := np.flatnonzero(repeated[start : start + table.num_rows])):
            answers = pc.list_flatten(table["answers"].take(indices)).to_pylist()
            verdicts[start + indices] = _hashes([_comparable(_verdict(each)) for each in answers])
    parts = np.flatnonzero(verdicts)
    return parts, prompts[parts], verdicts[parts]


def _comparable(verdict: str) -> bytes:
    return " ".join(verdict.casefold().split()).rstrip(".!。").encode()


def _hashes(values: list[bytes]) -> np.ndarray:
    return np.array([xxh3_64_intdigest(each) if each else 0 for each in values], np.uint64)
