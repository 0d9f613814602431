"""From files to encoded examples on disk, with an account of every row. The work is done once for each content."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune import terminal
from finetune.data import store
from finetune.data.cache import cached
from finetune.data.example import Example, Flag
from finetune.data.format import Format
from finetune.data.holdout import hold_out
from finetune.data.load import Reading, refuse_void_settings
from finetune.data.prepared import Account, Flagged, Input, Prepared, PreparedInput
from finetune.data.sources import Source, find_source, find_sources
from finetune.data.tokenize import Encoder, choose_format
from finetune.data.tokenizer import tokenizer_hash
from finetune.errors import InputError
from finetune.files import read_json, write_json
from finetune.settings import Data, Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FLAGS_KEPT = 1000
BATCH_ROWS = 1000
BATCH_CHARACTERS = 2_000_000


def prepare(
    settings: Settings, tokenizer: "PreTrainedTokenizerBase", max_length: int, model_stop_ids: list[int]
) -> Prepared:
    """Rows that cannot be used are left out and flagged; whether that stops the run is for the checks to say."""
    train, valid = find_sources(settings)
    refuse_void_settings(settings, train, valid)

    def build(folder: Path) -> None:
        if next(Reading(train, settings).examples(), None) is None:
            _Pass(train, settings, {}).refuse_as_unreadable()
        format = choose_format(tokenizer, settings, max_length, model_stop_ids, Reading(train, settings).examples())
        encoder = Encoder(tokenizer, settings, format)
        flags: dict[str, Flagged] = {}
        training = _Pass(train, settings, flags)
        if valid:
            inputs = [
                training.account(training.encode(encoder, folder / "train.arrow")),
                (validation := _Pass(valid, settings, flags)).account(
                    validation.encode(encoder, folder / "valid.arrow")
                ),
            ]
        else:
            index = training.encode(encoder, folder / "all.arrow")
            examples = index[index["starts_example"]]
            held = hold_out(examples["row_hash"], examples["example_hash"], settings.seed)
            held = held[np.cumsum(index["starts_example"]) - 1]
            store.divide(folder / "all.arrow", held, folder / "train.arrow", folder / "valid.arrow")
            (folder / "all.arrow").unlink()
            inputs = [training.account(index, held)]
        _write_record(folder, inputs, format, flags)

    choices = [max_length, model_stop_ids, None if valid else settings.seed]
    folder = cached([_identity([train, valid], settings, tokenizer), choices], build)
    inputs, format, flags = _read_record(folder)
    sets = store.open_set(folder / "train.arrow"), store.open_set(folder / "valid.arrow")
    return Prepared(*sets, inputs[0], inputs[1] if valid else None, format, flags, folder)


def prepare_input(
    data: Data, settings: Settings, tokenizer: "PreTrainedTokenizerBase", format: Format
) -> PreparedInput:
    """Validation data alone, written out in a format that is already settled. Nothing is held out."""
    source = find_source(data, settings, "valid")

    def build(folder: Path) -> None:
        flags: dict[str, Flagged] = {}
        reading = _Pass(source, settings, flags)
        index = reading.encode(Encoder(tokenizer, settings, format), folder / "valid.arrow")
        _write_record(folder, [reading.account(index)], format, flags)

    folder = cached([_identity([source], settings, tokenizer), asdict(format)], build)
    inputs, _, flags = _read_record(folder)
    return PreparedInput(store.open_set(folder / "valid.arrow"), inputs[0], flags)


class _Pass:
    """Encodes one source, and counts what becomes of its rows and tokens."""

    def __init__(self, source: Source, settings: Settings, flags: dict[str, Flagged]) -> None:
        self.source, self.settings, self.flags = source, settings, flags
        self.reading = Reading(source, settings)
        self.rows_left_out: Counter[str] = Counter()
        self.tokens_left_out: Counter[str] = Counter()
        self.faults: list[Flag] = []  # why the first rows were left out

    def encode(self, encoder: Encoder, path: Path) -> np.ndarray:
        """Write the examples to `path`, and give the index of their parts."""
        indexes = []
        total = sum(file.size for file in self.source.files)
        with store.writer(path) as writer, terminal.progress(f"Preparing {self.source.name}", total) as update:
            for examples in self._batches():
                kept = []
                for example, outcome in zip(examples, encoder.encode(examples), strict=True):
                    for flag in outcome.flags:
                        self._flag(flag, left_out=not outcome.parts and flag.name == outcome.left_out)
                    if outcome.left_out and outcome.tokens_left_out:
                        self.tokens_left_out[outcome.left_out] += outcome.tokens_left_out
                    if outcome.parts:
                        kept.append((example, outcome))
                    else:
                        self.rows_left_out[str(outcome.left_out)] += 1
                if kept:
                    batch = store.to_batch(kept)
                    writer.write_batch(batch.records)
                    indexes.append(batch.index)
                update(self.reading.position)
        if not indexes:
            raise self._nothing_left()
        return np.concatenate(indexes)

    def refuse_as_unreadable(self) -> None:
        for _ in self._batches():
            pass
        raise self._nothing_left()

    def account(self, index: np.ndarray, held: np.ndarray | None = None) -> Input:
        held = np.zeros(len(index), bool) if held is None else held
        # A long text with windows on both sides counts as kept.
        held_rows = np.logical_and.reduceat(held, np.flatnonzero(index["starts_row"]))
        by_line = self.settings.sample_by == "line" and all(file.kind == "text" for file in self.source.files)
        return Input(
            self.source.name,
            self.source.hash,
            self.reading.description,
            by_line,
            _account((~held_rows).sum(), held_rows.sum(), self.rows_left_out),
            _account(index["length"][~held].sum(dtype=int), index["length"][held].sum(dtype=int), self.tokens_left_out),
        )

    def _batches(self) -> Iterator[list[Example]]:
        batch: list[Example] = []
        size = 0
        for each in self.reading:
            if isinstance(each, Example):
                batch.append(each)
                size += len(each.text or each.completion) + len(each.prompt) + len(each.reasoning)
                size += sum(len(message["content"]) for message in each.messages) if each.messages else 0
            elif isinstance(each, Flag):
                self._flag(each, left_out=True)
                self.rows_left_out[each.name] += 1
            else:
                self.rows_left_out[each.reason] += 1
            if len(batch) == BATCH_ROWS or size > BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _flag(self, flag: Flag, left_out: bool) -> None:
        seen = self.flags.get(flag.name) or Flagged(0, 0, [])
        if len(seen.first) < FLAGS_KEPT:
            seen.first.append(flag)
        self.flags[flag.name] = Flagged(seen.count + 1, max(seen.most_tokens, flag.tokens), seen.first)
        if left_out and len(self.faults) < 5:
            self.faults.append(flag)

    def _nothing_left(self) -> InputError:
        if not self.faults:
            return InputError(f"{self.source.name} is empty: it holds no example", "add examples, or name other data")
        names = {flag.name for flag in self.faults}
        rows = [f"\n  {flag.source}: {flag.detail or flag.name}{_length(flag)}" for flag in self.faults]
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self.rows_left_out.items())
        if names & {"too-long", "nothing-to-train"} and (most := max(each.most_tokens for each in self.flags.values())):
            fix = f"--max-length {most} keeps them all"
        elif names & {"template-error", "dropped-by-template"}:
            fix = "use a model or a --chat-template that takes such rows, or change the rows"
        elif "lost-text" in names:
            fix = "use a model whose tokenizer can write this text"
        else:
            fix = "mend these rows; --prompt and --completion choose other columns"
        return InputError(f"no row of {self.source.name} can be used ({counts}){''.join(rows)}", fix)


def _length(flag: Flag) -> str:
    return f" ({flag.tokens:,} tokens)" if flag.tokens else ""


def _account(kept: int, held_out: int, left_out: Counter[str]) -> Account:
    return Account(int(kept + held_out + left_out.total()), int(kept), int(held_out), dict(left_out))


def _identity(sources: list[Source | None], settings: Settings, tokenizer: "PreTrainedTokenizerBase") -> list[Any]:
    """File names are part of it, as they stand in each example's source."""
    shaping = {each.name for each in fields(settings) if each.metadata["group"] in ("data", "format")} | {"eos_token"}
    return [
        [source and (source.name, source.hash, [file.label for file in source.files]) for source in sources],
        {name: value for name, value in settings.given("result").items() if name in shaping - {"skip_bad_rows"}},
        tokenizer_hash(tokenizer),
    ]


def _write_record(folder: Path, inputs: list[Input], format: Format, flags: dict[str, Flagged]) -> None:
    record = {
        "inputs": [asdict(each) for each in inputs],
        "format": asdict(format),
        "flags": {name: asdict(each) for name, each in flags.items()},
    }
    write_json(folder / "prepared.json", record)


def _read_record(folder: Path) -> tuple[list[Input], Format, dict[str, Flagged]]:
    record = read_json(folder / "prepared.json")
    inputs = [
        Input(**each | {"rows": Account(**each["rows"]), "tokens": Account(**each["tokens"])})
        for each in record["inputs"]
    ]
    flags = {
        name: Flagged(**each | {"first": [Flag(**flag) for flag in each["first"]]})
        for name, each in record["flags"].items()
    }
    return inputs, Format(**record["format"]), flags
