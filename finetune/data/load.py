"""One pass over a source: each of its rows as an Example, or the reason why it is none."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from finetune.data.arrow import read_dataset, read_parquet
from finetune.data.columns import TEMPLATES, Columns, check_templates, match_columns, unknown_columns
from finetune.data.example import Example, Flag, Shape
from finetune.data.json_files import read_json
from finetune.data.lines import read_text
from finetune.data.normalise import normalise
from finetune.data.rows import BLANK, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, NotData, Row, is_blank, plain_name
from finetune.data.sources import File, Source
from finetune.data.tables import read_table
from finetune.errors import InputError
from finetune.settings import Settings, flag

# A file's first rows may be the broken ones, so this many get the chance to show its shape.
ROWS_TO_FIND_SHAPE = 100
_NOT_AN_OBJECT = 'the row is not an object with columns, such as {"text": ...} or {"messages": [...]}'


class Reading:
    """Iterate over it for the rows; afterwards it knows how they were understood."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source, self.settings = source, settings
        self.position = 0  # out of the sum of the files' sizes
        self.characters = 0  # in the examples so far
        self.shapes: set[Shape] = set()  # of the files' columns
        self._descriptions: dict[str, None] = {}
        self._extras: dict[str, bool] = {}  # the other columns, and whether they are used
        self._message_keys: set[str] = set()  # that are not used

    def __iter__(self) -> Iterator[Example | Flag | NotData]:
        before = 0
        for file in self.source.files:
            yield from self._examples(file, before)
            before += file.size

    def examples(self) -> Iterator[Example]:
        """For choosing a format. Each kind of file comes first with one example, so that none hides behind another."""
        files = self.source.files
        kinds = {file.label if file.kind != "text" else "": file for file in files} if len(files) > 1 else {}
        for file in kinds.values():
            yield from islice((each for each in self._examples(file, 0) if isinstance(each, Example)), 1)
        yield from (each for each in self if isinstance(each, Example))

    @property
    def description(self) -> str:
        used = [name for name, is_used in self._extras.items() if is_used]
        ignored = [name[:40] for name, is_used in self._extras.items() if not is_used]
        ignored += [f"{key[:40]} in messages" for key in sorted(self._message_keys)]
        text = "; ".join(self._descriptions) + (f", with {', '.join(used)}" if used else "")
        more = f" and {len(ignored) - 20:,} more" if len(ignored) > 20 else ""
        return text + (f" (ignored: {', '.join(ignored[:20])}{more})" if ignored else "")

    def _examples(self, file: File, before: int) -> Iterator[Example | Flag | NotData]:
        columns: Columns | None = None
        unknown: list[tuple[str, dict[str, Any]]] = []
        for number, value in _rows(file, self.settings):
            self.position = before + number
            source = f"{file.label}:{number}"
            if isinstance(value, dict) and _is_empty(value):
                value = BLANK
            if isinstance(value, dict) and columns is None:
                columns = match_columns(value, self.settings)
                if columns is None:
                    unknown.append((source, value))
                    if len(unknown) == ROWS_TO_FIND_SHAPE:
                        break
                    continue
                self._descriptions[columns.description] = None
                self.shapes.add(columns.shape)
                yield from (self._example(*each, file, columns) for each in unknown)
            yield self._example(source, value, file, columns)
        if unknown and columns is None:
            raise unknown_columns(*unknown[0], self.settings, file.kind in ("csv", "tsv"))

    def _example(self, source: str, value: Any, file: File, columns: Columns | None) -> Example | Flag | NotData:
        if isinstance(value, NotData):
            return value
        try:
            if isinstance(value, dict) and columns:
                example = normalise(source, self._named(value, columns), columns, self._message_keys)
            elif isinstance(value, str) and not columns:
                if is_blank(value):
                    return BLANK
                example = Example(source, "text", text=value)
                self._descriptions[f"text {self.settings.sample_by}s" if file.kind == "text" else "strings"] = None
            else:
                raise value if isinstance(value, BadRow) else BadRow(_NOT_AN_OBJECT)
            self.characters += _checked_size(example)
        except BadRow as error:
            return Flag("bad-row", source, str(error).encode(errors="backslashreplace").decode())
        return example

    def _named(self, row: dict[str, Any], columns: Columns) -> dict[str, Any]:
        names, extras = _plain_names(tuple(row), columns.needed, columns.optional)
        self._extras.update(extras)
        return dict(zip(names, row.values(), strict=True))


@lru_cache(maxsize=256)
def _plain_names(
    keys: tuple[str, ...], needed: tuple[str, ...], optional: tuple[str, ...]
) -> tuple[list[str], dict[str, bool]]:
    names = [plain_name(key) for key in keys]
    for name in (*needed, *optional):
        if names.count(name) > 1:
            raise BadRow(f"two columns are named {name}, apart from case and spaces")
    return names, {name: name in optional for name in names if name not in needed}


def _is_empty(row: dict[str, Any]) -> bool:
    """As an exported spreadsheet's empty row is. A lone null is a missing value instead."""
    return all(map(is_blank, row.values())) and list(row.values()) not in ([], [None])


def _checked_size(example: Example) -> int:
    content = example.content()
    if len(content) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{content[error.start]} is half of a character: the text was cut inside an emoji") from None
    return len(content)


def _rows(file: File, settings: Settings) -> Iterator[Row]:
    def columns_used(names: list[str]) -> int:
        columns = match_columns(names, settings)
        return len(columns.needed) if columns else 0

    match file.kind:
        case "text":
            return read_text(file, settings)
        case "json" | "jsonl":
            return read_json(file, settings)
        case "csv" | "tsv":
            return read_table(file, settings, columns_used)
        case "parquet":
            return read_parquet(Path(file.content))
        case "dataset":
            return read_dataset(file.content)


def refuse_void_settings(settings: Settings, train: Source, valid: Source | None) -> None:
    """A setting that this data gives nothing to act on is a mistake about the data."""
    sources = [train, valid] if valid else [train]
    kinds = {file.kind for source in sources for file in source.files}
    applies = {
        "subset": (any(source.from_hub for source in sources), "a Hub data set"),
        "split": (train.from_hub, "a Hub data set in --train"),
        "field": ("json" in kinds, "a .json file"),
        "sample_by": ("text" in kinds, "a .txt file"),
        "escapes": ("text" in kinds, "a .txt file"),
        "encoding": (bool(kinds - {"parquet", "dataset"}), "a text, JSON or CSV file"),
        **dict.fromkeys(TEMPLATES, (kinds != {"text"}, "data with columns")),
    }
    void = [name for name in settings.given("result") if name in applies and not applies[name][0]]
    if void:
        raise InputError(
            "; ".join(f"{flag(name)} needs {applies[name][1]}" for name in void) + f", and the data is {train.name}",
            f"leave out {' and '.join(map(flag, void))}",
        )
    check_templates(settings)
