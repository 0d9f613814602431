"""Short ways to write a data file and read it back."""

import gzip
import json
from pathlib import Path

from finetune.data.example import Example, Flag
from finetune.data.load import Reading, refuse_void_settings
from finetune.data.sources import find_sources
from finetune.settings import Settings


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return name


def jsonl(*rows, name="data.jsonl"):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))


def reading(train, **settings):
    settings = Settings(train=train, **settings)
    sources = find_sources(settings)
    refuse_void_settings(settings, *sources)
    return Reading(sources[0], settings)


def examples(train, **settings):
    rows = list(reading(train, **settings))
    assert [row for row in rows if isinstance(row, Flag)] == []
    return [row for row in rows if isinstance(row, Example)]


def texts(train, **settings):
    return {each.source: each.text for each in examples(train, **settings)}


def pairs(train, **settings):
    return [(each.prompt, each.completion) for each in examples(train, **settings)]


def bad_rows(train, **settings):
    return {row.source: row.detail for row in reading(train, **settings) if isinstance(row, Flag)}
