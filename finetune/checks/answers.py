"""Answers that teach nothing, or the wrong thing."""

import pyarrow as pa
import pyarrow.compute as pc

from finetune.checks import scan
from finetune.checks.finding import Problem, check, counted, row
from finetune.job import Job

# What a missing value becomes when a script or a person writes it down. The second kind can be labels too.
_MISSING = {"", "nan", "<NA>", "[object Object]"}
_MISSING_OR_LABEL = {"None", "null", "NULL", "NaN", "undefined", "N/A", "TODO", "...", "…", "-", ".", "?"}
LABEL_CHARACTERS = 40
LOOP_CHARACTERS = 200
LOOP_REPEATS = 5
CONSTANT_ROWS = 20


@check("warning", cached=True)
def degenerate_answer(job: Job) -> Problem | None:
    """An answer or its reasoning ends in a loop of one phrase, as generated data can, or is a missing value written
    out, such as `nan`, `None` or `...`. Where the answers are short labels, `None` and its like are taken as
    labels."""
    if job.data.format.kind == "text":
        return None
    lengths = [(pc.sum(pc.binary_length(each)).as_py() or 0, len(each)) for each in scan.answers(job)]
    are_labels = sum(total for total, _ in lengths) <= LABEL_CHARACTERS * sum(number for _, number in lengths)
    placeholders = _MISSING if are_labels else _MISSING | _MISSING_OR_LABEL

    def describe(answer: str) -> str | None:
        answer = answer.strip()
        return scan.quoted(answer) if answer in placeholders else _loop(answer)

    count, rows = scan.search(job, ["answers", "reasoning"], _long_or_tiny, describe)
    if not count:
        return None
    message = counted(count, "row has", "rows have") + " an answer that loops, or that stands for a missing value"
    return Problem(count, message, "write these answers again, or remove the rows", rows)


def _long_or_tiny(answers: pa.ChunkedArray) -> pa.ChunkedArray:
    lengths = pc.binary_length(answers)
    return pc.or_(pc.greater_equal(lengths, LOOP_CHARACTERS), pc.less_equal(lengths, 20))


def _loop(answer: str) -> str | None:
    """The period of a loop is the distance back to where the answer's last words came before."""
    tail = answer[-24:]
    before = answer.rfind(tail, 0, -1)
    if before < 0:
        return None
    phrase = answer[before + len(tail) :]
    repeats = max(LOOP_REPEATS, LOOP_CHARACTERS // len(phrase))
    # Rows of zeros and ruled lines repeat by nature.
    if answer.endswith(phrase * repeats) and any(each.isalpha() for each in phrase):
        return f"repeats {scan.quoted(phrase.strip())}"
    return None


@check("warning", cached=True)
def constant_answer(job: Job) -> Problem | None:
    """Twenty or more training rows all have the same answer, as when `--completion answer` lacks its braces."""
    if job.data.format.kind == "text" or len(job.data.train) < CONSTANT_ROWS:
        return None
    seen: set[str] = set()
    for each in scan.answers(job):
        seen.update(pc.unique(each)[:2].to_pylist())
        if len(seen) > 1:
            return None
    message = f"every training row has the same answer, {scan.quoted(seen.pop().strip())}"
    fix = "name the column that holds the answers, in braces: --completion '{answer}'"
    return Problem(job.data.train_input.rows.kept, message, fix, [row(scan.source(job.data.train, 0))])
