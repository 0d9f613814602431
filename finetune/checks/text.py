"""Text that was damaged, written for another model, or cut up wrongly before it got here."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from finetune.checks import scan
from finetune.checks.finding import Problem, check, counted
from finetune.job import Job

_EOS_STRINGS = [
    "</s>",
    "<eos>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<end_of_turn>",
    "<turn|>",
    "<|END_OF_TURN_TOKEN|>",
    "<｜end▁of▁sentence｜>",
]
# HTML's <s>old price</s> is no EOS. Llama's <s> opens the text, or an instruction.
_STRUCK_OUT = re.compile(
    r"(?<!^)<s(?: [^<>]*)?>(?!\s*\[INST\])(?:[^<]|<(?!/?s[ >]))*+</s>|^<s>[^<\[]*+</s>(?=\s*[^\s<])"
)

# How the bytes that continue a UTF-8 character look in Windows-1252 or Latin-1.
_NEXT = f"[\x80-\xbf{bytes(range(0x80, 0xA0)).decode('cp1252', errors='ignore')}]"
# One such pair can be real text ("café »" with a no-break space), so most scripts need two in a row.
_MOJIBAKE = (
    f"[ÂÃÄÅ]{_NEXT}|â[‚„†ˆ\x80\x82\x84\x86\x88]{_NEXT}|â€|ï»¿|ï¿½|ð[Ÿ\x9f]{_NEXT}|\ufffd"
    f"|(?:[Î-Û]{_NEXT}){{2}}|(?:[à-í]{_NEXT}{{2}}){{2}}"
)
# A word in capitals may end in one of those letters: "IRMÃ”", "PÅ…".
_MOJIBAKE_IN_CONTEXT = re.compile(f"(?!(?<=[A-ZÇ])[ÃÄÅ][”’“»…–—\xa0®™](?!\\w))(?:{_MOJIBAKE})")

_BROKEN_OFF = (
    r"\pL[,:，、]\s*$"
    r"|\pL (?:the|an|of|and|or|to|with|that|which|his|her|their|was|were|had|from|by|as|but)\s*$"
    r"|^(?:A|Answer|Assistant|Response|Output|### (?:Response|Assistant)):[^:]*$"
)
RUNNING_TEXT_LINES = 5
RUNNING_TEXT_SHARE = 0.15


@check("warning", cached=True)
def foreign_eos(job: Job) -> Problem | None:
    """The text holds another model's end token, such as `</s>` or `<|eot_id|>`. To this tokenizer it is ordinary
    text, which the model learns to spell out. HTML's `<s>…</s>` does not count."""
    own = job.tokenizer.get_added_vocab()
    foreign = [each for each in _EOS_STRINGS if each not in own]

    def describe(text: str) -> str | None:
        text = _STRUCK_OUT.sub("", text)
        return next((each for each in foreign if each in text), None)

    count, rows = scan.search(job, scan.ALL_TEXT, scan.matches("|".join(map(re.escape, foreign))), describe)
    if not count:
        return None
    message = counted(count, "row holds", "rows hold") + " another model's end token, which this one reads as text"
    return Problem(count, message, "take it out of the text: this model's own end token is added for you", rows)


@check("warning", cached=True)
def mojibake(job: Job) -> Problem | None:
    """The text was once decoded with the wrong encoding: it has `Ã©` for `é`, `â€™` for `’`, or the replacement
    character U+FFFD."""

    def describe(text: str) -> str | None:
        match = _MOJIBAKE_IN_CONTEXT.search(text)
        return match and scan.quoted(text[max(0, match.start() - 12) : match.end() + 12])

    count, rows = scan.search(job, scan.ALL_TEXT, scan.matches(_MOJIBAKE), describe)
    if not count:
        return None
    message = counted(count, "row has", "rows have") + " characters garbled by a wrong encoding"
    fix = "export the data again as UTF-8, or repair it with the ftfy package"
    if job.settings.encoding:
        fix = f"if the file is UTF-8, leave out --encoding {job.settings.encoding}; otherwise {fix}"
    return Problem(count, message, fix, rows)


@check("warning", cached=True)
def running_text(job: Job) -> Problem | None:
    """A `.txt` file is read one example a line, but many of its lines break off in mid-sentence or are an answer
    without its question. The model would learn each fragment without its context, and learn to stop after it."""
    if not job.data.train_input.by_line:
        return None

    def is_fragment(lines: pa.ChunkedArray) -> pa.ChunkedArray:
        # A line with an escaped newline was made to be an example.
        return pc.and_not(pc.match_substring_regex(lines, _BROKEN_OFF), pc.match_substring(lines, "\n"))

    count, rows = scan.search(job, ["answers"], is_fragment, lambda line: scan.quoted(line, 80))
    lines = sum(len(scan.keys(data)[0]) for data in (job.data.train, job.data.valid))
    if count < max(RUNNING_TEXT_LINES, RUNNING_TEXT_SHARE * lines):
        return None
    message = f"each line is trained alone, but this is running text: {count:,} of {lines:,} lines are fragments"
    fix = "--sample-by document keeps the text whole; --sample-by paragraph cuts it at blank lines"
    return Problem(count, message, fix, rows)
