"""From files to encoded examples on disk. The work is done once for each content."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune.data import store
from finetune.data.cache import cached
from finetune.data.example import Flag
from finetune.data.format import Format
from finetune.data.holdout import hold_out
from finetune.data.ledger import Ledger
from finetune.data.load import Reading, refuse_void_settings
from finetune.data.prepared import Account, Flagged, Input, Prepared, PreparedInput
from finetune.data.sources import Source, find_source, find_sources
from finetune.data.tokenize import Encoder, choose_format
from finetune.data.tokenizer import added_for_template, tokenizer_hash
from finetune.errors import InputError
from finetune.files import read_json, write_json
from finetune.settings import Data, Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """A batch is thousands of short-lived objects, which would set off walks over all that the libraries hold."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_fewer_collections()
def prepare(
    settings: Settings, tokenizer: "PreTrainedTokenizerBase", max_length: int, model_stop_ids: list[int]
) -> Prepared:
    """Rows that cannot be used are left out and flagged; whether that stops the run is for the checks to say."""
    train, valid = find_sources(settings)
    refuse_void_settings(settings, train, valid)

    def build(folder: Path) -> None:
        sample = Reading(train, settings)
        format = choose_format(tokenizer, settings, max_length, model_stop_ids, sample.examples())
        if settings.reasoning and sample.shapes and "pair" not in sample.shapes:
            raise InputError(
                f"--reasoning needs prompts and completions, and {train.name} holds {sample.description}",
                "leave out --reasoning; in a conversation, reasoning belongs to the assistant's message",
            )
        encoder = Encoder(tokenizer, settings, format)
        flags: dict[str, Flagged] = {}
        training = Ledger(train, settings, flags)
        if valid:
            inputs = [
                _encode_whole(training, encoder, folder / "train.arrow"),
                _encode_whole(Ledger(valid, settings, flags), encoder, folder / "valid.arrow"),
            ]
        else:
            inputs = [_encode_and_hold_out(training, encoder, folder, settings.seed)]
        _write_record(folder, inputs, format, flags)

    choices = [max_length, model_stop_ids, None if valid else settings.seed]
    folder = cached([_identity([train, valid], settings, tokenizer), choices], build)
    inputs, format, flags = _read_record(folder)
    sets = store.open_set(folder / "train.arrow"), store.open_set(folder / "valid.arrow")
    return Prepared(*sets, inputs[0], inputs[1] if valid else None, format, flags, folder)


@_fewer_collections()
def prepare_input(
    data: Data, settings: Settings, tokenizer: "PreTrainedTokenizerBase", format: Format
) -> PreparedInput:
    """Validation data alone, written out in a format that is already settled. Nothing is held out."""
    source = find_source(data, settings, "valid")

    def build(folder: Path) -> None:
        flags: dict[str, Flagged] = {}
        encoder = Encoder(tokenizer, settings, format)
        account = _encode_whole(Ledger(source, settings, flags), encoder, folder / "valid.arrow")
        _write_record(folder, [account], format, flags)

    folder = cached([_identity([source], settings, tokenizer), asdict(format)], build)
    inputs, _, flags = _read_record(folder)
    return PreparedInput(store.open_set(folder / "valid.arrow"), inputs[0], flags)


def _encode_whole(ledger: Ledger, encoder: Encoder, path: Path) -> Input:
    index = store.write(path, ledger.encode(encoder))
    return ledger.account(index, np.zeros(len(index), bool))


def _encode_and_hold_out(ledger: Ledger, encoder: Encoder, folder: Path, seed: int) -> Input:
    both = folder / "all.arrow"
    index = store.write(both, ledger.encode(encoder))
    starts = index["starts_example"]
    try:
        held = hold_out(index["row_hash"][starts], index["example_hash"][starts], seed)[np.cumsum(starts) - 1]
    except InputError:
        if ledger.faults:  # the rows that were left out are the real cause
            raise ledger.too_few("only one distinct row") from None
        raise
    store.divide(both, held, folder / "train.arrow", folder / "valid.arrow")
    both.unlink()
    return ledger.account(index, held)


def _identity(sources: list[Source | None], settings: Settings, tokenizer: "PreTrainedTokenizerBase") -> list[Any]:
    """File names are part of it, as they stand in each example's source."""
    shaping = {each.name for each in fields(settings) if each.metadata["group"] in ("data", "format")} | {"eos_token"}
    return [
        [source and (source.name, source.hash, [file.label for file in source.files]) for source in sources],
        {name: value for name, value in settings.given("result").items() if name in shaping - {"skip_bad_rows"}},
        tokenizer_hash(tokenizer),
        added_for_template(tokenizer),  # an earlier run's tokenizer has the same hash, but has trained them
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
