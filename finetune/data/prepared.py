"""The result of preparing the data: the examples, and an account of everything that was read."""

from dataclasses import dataclass
from pathlib import Path

from finetune.data.encoded import EncodedSet
from finetune.data.example import Flag
from finetune.data.format import Format


@dataclass(frozen=True)
class Account:
    """Rows or tokens of one input: read = kept + held_out + the sum of left_out."""

    read: int
    kept: int
    held_out: int
    left_out: dict[str, int]  # by reason: "blank", or the name of the flag


@dataclass(frozen=True)
class Input:
    """What came of --train or of --valid."""

    name: str  # as the user would say it: "train.txt", "data/ (12 files)"
    hash: str  # of the content, whatever the files are called
    columns: str  # how rows were understood: "text lines", "question and answer", "ShareGPT conversations"
    by_line: bool  # .txt read one example a line
    rows: Account
    tokens: Account


@dataclass(frozen=True)
class Flagged:
    """All the flags of one name: their number, the largest `tokens`, and the first thousand of them."""

    count: int
    most_tokens: int
    first: list[Flag]


@dataclass(frozen=True)
class Prepared:
    train: EncodedSet
    valid: EncodedSet
    train_input: Input
    valid_input: Input | None  # None when the validation examples were held out
    format: Format
    flags: dict[str, Flagged]
    cache: Path  # a folder of this preparation alone, where work derived from it may be kept


@dataclass(frozen=True)
class PreparedInput:
    """One input on its own, for scoring a model."""

    examples: EncodedSet
    input: Input
    flags: dict[str, Flagged]
