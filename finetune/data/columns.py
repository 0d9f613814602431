"""Which columns make up an example: the known shapes, and the --prompt, --completion and --reasoning templates."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from finetune.data.escapes import unescape
from finetune.data.example import Shape
from finetune.data.messages import REASONING_KEYS
from finetune.data.rows import plain_name
from finetune.errors import InputError
from finetune.settings import Settings

TEMPLATES = ("prompt", "completion", "reasoning")
SYSTEM_KEYS = ("system", "system_prompt")
CHATS = {
    "messages": "OpenAI messages",
    "conversations": "ShareGPT conversations",
    "conversation": "conversations",
}
PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("prompt", "response"),
    ("input", "output"),
)
_MATERIAL = ("context", "passage", "input", "choices", "options")
_PROMPTS = ("prompt", "question", "instruction")
# Braces that are empty or hold a quoted key are JSON, and stay as they are.
_FIELD = re.compile(r"""\{\{|\}\}|\{ *([^{}"'\\\s][^{}"\\\n]*)\}""")


@dataclass(frozen=True)
class Template:
    """Text, a column, text, and so on. Nothing in it is ever evaluated."""

    pieces: tuple[str, ...]
    typed_by_user: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return self.pieces[1::2]


@dataclass(frozen=True)
class Columns:
    """How the rows of one file are understood."""

    shape: Shape
    description: str
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    prompt: Template | None = None
    completion: Template | None = None  # also the whole of a plain text
    reasoning: Template | None = None
    telling: tuple[str, ...] = ()  # not used, but likely to be part of the example


def parse_template(text: str) -> Template:
    pieces, at, depth = [""], 0, 0
    for match in _FIELD.finditer(text):
        between = text[at : match.start()]
        pieces[-1] += between
        depth += between.count("{") - between.count("}")
        if match[1]:
            pieces += [plain_name(match[1]), ""]
        elif match[0] == "}}" and depth > 0:  # the end of JSON whose braces were not doubled
            pieces[-1] += "}}"
            depth -= 2
        else:
            pieces[-1] += match[0][0]
        at = match.end()
    pieces[-1] += text[at:]
    pieces[::2] = map(unescape, pieces[::2])
    return Template(tuple(pieces), typed_by_user=True)


def match_columns(names: Iterable[str], settings: Settings) -> Columns | None:
    """How rows with these columns are read, or None if they fit no shape."""
    present = set(map(plain_name, names))
    prompt, completion, reasoning = _templates(settings)
    if not prompt and not completion and (chat := next((name for name in CHATS if name in present), None)):
        return Columns("chat", CHATS[chat], (chat,), (*SYSTEM_KEYS, "tools", "functions"))

    asks, answers = next((pair for pair in PAIRS if present.issuperset(pair)), (None, None))
    if prompt and not answers:
        answers = next((name for _, name in PAIRS if name in present and name not in prompt.columns), None)
    if completion and not asks:
        asks = next((name for name, _ in PAIRS if name in present and name not in completion.columns), None)
    if settings.prompt == "" or (completion and asks in completion.columns):
        asks = None
    optional: tuple[str, ...] = (*SYSTEM_KEYS, "tools", "history")
    if asks and not prompt:
        optional += ("input", "context") if asks == "instruction" else ()
        prompt = _column(asks)
    completion = completion or _column(answers or ("" if prompt else "text"))

    needed = tuple(dict.fromkeys(name for each in (prompt, completion, reasoning) if each for name in each.columns))
    if not present.issuperset(needed):
        return None
    description = " and ".join([", ".join(needed[:-1]), needed[-1]] if len(needed) > 1 else needed)
    detected = settings.prompt is None and settings.completion is None
    if not prompt:
        description = f"the {description} column{'s' * (len(needed) > 1)}"
        return Columns("text", description, needed, completion=completion, telling=_PROMPTS if detected else ())
    optional += REASONING_KEYS if settings.reasoning is None else ()
    optional = tuple(name for name in optional if name not in needed)
    telling = tuple(name for name in _MATERIAL if detected and name not in needed + optional)
    return Columns("pair", description, needed, optional, prompt, completion, reasoning, telling)


def check_templates(settings: Settings) -> None:
    prompt, completion, _ = _templates(settings)
    if settings.completion is not None and not (completion and completion.columns):
        raise InputError("--completion names no column", "put the column in braces: --completion ' {answer}'")
    if prompt and not prompt.columns and re.fullmatch(r"\w+", prompt.pieces[0]):
        raise InputError("--prompt names no column", f"put the column in braces: --prompt '{{{settings.prompt}}}'")


def unknown_columns(where: str, row: dict[str, Any], settings: Settings, is_table: bool) -> InputError:
    """Why a file with rows like this one fits no shape."""
    names = [plain_name(name) for name in row]
    listed = ", ".join(name[:40] for name in names[:20]) + (", ..." if len(names) > 20 else "")
    for flag, template in zip(TEMPLATES, _templates(settings), strict=True):
        for column in template.columns if template else ():
            if column not in names:
                close = difflib.get_close_matches(column, names, n=1)
                return InputError(
                    f"--{flag} uses {{{column}}}, but the columns at {where} are {listed}",
                    f"did you mean {{{close[0]}}}?" if close else "use one of those; {{ and }} give plain braces",
                )
    if settings.prompt:
        return InputError(f"no column at {where} is known as the answer: {listed}", "name it: --completion ' {COLUMN}'")
    arrays = [key for key, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if arrays and not arrays[0].isspace() and not {"role", "from"} & set(row[arrays[0]][0]):
        fix = f"if the rows are under {arrays[0]}, add --field {arrays[0]}"
    elif {"role", "content"} <= {*names} or {"from", "value"} <= {*names}:
        fix = 'these are single messages; make each conversation one JSON row: {"messages": [...]}'
    elif "chosen" in names:
        fix = "this is preference data; --completion '{chosen}' trains on the preferred answers alone"
    else:
        first, last = (names[0], names[-1]) if len(names) > 1 and len(listed) < 60 else ("A", "B")
        fix = (
            f"say how to use them, as in --prompt '{{{first}}}\\n' --completion '{{{last}}}', or --completion alone "
            "for plain text; or name them text, prompt and completion, question and answer, or messages"
        )
        fix += "; if the table has no header, add one with such names" * is_table
    return InputError(f"the columns at {where} fit no known shape: {listed}", fix)


def _column(name: str) -> Template:
    return Template(("", name, ""))


def _templates(settings: Settings) -> list[Template | None]:
    return [parse_template(text) if (text := getattr(settings, name)) else None for name in TEMPLATES]
