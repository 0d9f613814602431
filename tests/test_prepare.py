import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_files import jsonl, write
from small_tokenizers import CHATML, assistant, build, user

from finetune.data import ledger
from finetune.data.cache import cached
from finetune.data.holdout import hold_out
from finetune.data.prepare import prepare, prepare_input
from finetune.data.prepared import Account
from finetune.data.tokenizer import load_tokenizer
from finetune.errors import InputError
from finetune.settings import Settings

LINES = "".join(f"line {number}\n" for number in range(100))


@pytest.fixture(autouse=True)
def an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def prepared(train, tokenizer=None, max_length=200, **settings):
    return prepare(Settings(train=train, **settings), tokenizer or build(), max_length, [])


def decoded(examples):
    return build().batch_decode(examples.table["input_ids"].to_pylist())


def test_train_txt_and_valid_txt_become_memory_mapped_examples():
    write("valid.txt", "there")
    data = prepared(write("train.txt", "hello\\nworld\n\nthe end\n"))
    assert decoded(data.train) == ["hello\nworld</s>", "the end</s>"]
    assert decoded(data.valid) == ["there</s>"]
    assert data.train.table["source"].to_pylist() == ["train.txt:1", "train.txt:3"]
    assert data.train.trained_lengths.tolist() == (data.train.lengths - 1).tolist()
    assert data.train_input.rows == Account(3, 2, 0, {"blank": 1})
    assert (data.train_input.by_line, data.valid_input.name) == (True, "valid.txt")
    assert isinstance(data.train.dataset.data, datasets.table.MemoryMappedTable)


def test_every_row_and_token_is_accounted_for(monkeypatch):
    monkeypatch.setattr(ledger, "BATCH_ROWS", 7)
    monkeypatch.setattr(ledger, "FLAGS_KEPT", 2)
    good = [{"question": f"Q{number}", "answer": "yes"} for number in range(40)]
    data = prepared(jsonl(*[{"question": "Q"}] * 3, *good, {"question": "Q", "answer": "z" * 300}))
    assert data.train_input.rows == Account(44, 38, 2, {"bad-row": 3, "too-long": 1})
    kept, held, long = data.train.lengths.sum(), data.valid.lengths.sum(), data.flags["too-long"].most_tokens
    assert data.train_input.tokens == Account(kept + held + long, kept, held, {"too-long": long})
    assert data.flags["bad-row"].count == 3
    assert [flag.source for flag in data.flags["bad-row"].first] == ["data.jsonl:1", "data.jsonl:2"]
    contexts = data.train.table["context"].to_pylist() + data.valid.table["context"].to_pylist()
    assert sorted(contexts) == sorted(row["question"] for row in good)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "a.txt is empty"),
        ("a.csv", "question,answer\n", "a.csv is empty"),
        ("a.txt", "same\nsame\n", r"only one distinct example(.|\n)*give --valid"),
        ("a.csv", "question,answer\nQ,\nQ,", "no row of a.csv.*2 bad-row.*\n  a.csv:2: answer is empty\n  a.csv:3"),
        ("a.csv", "question,answer\nQ,A\nQ,", "only one distinct row.*\n  a.csv:3: answer is empty"),
        ("a.csv", "question,answer\nQ," + "z" * 300, "fix: --max-length 303"),
    ],
    ids=range(6),
)
def test_too_little_data_is_refused_with_the_cause_and_leaves_nothing_behind(name, content, message):
    thresholds = gc.get_threshold()
    with pytest.raises(InputError, match=message):
        prepared(write(name, content))
    assert list(Path("cache").rglob("*.arrow")) == []
    assert gc.get_threshold() == thresholds


def test_reasoning_is_refused_for_data_without_pairs():
    with pytest.raises(InputError, match="--reasoning needs prompts and completions"):
        prepared(jsonl({"text": "a", "why": "b"}), reasoning="{why}")


def test_the_held_out_share_follows_the_seed_and_not_names_or_order():
    first = prepared(write("a.txt", LINES))
    assert (len(first.train), len(first.valid), first.valid_input) == (95, 5, None)
    renamed = prepared(write("b.txt.gz", LINES))
    assert renamed.train_input.hash == first.train_input.hash
    assert renamed.valid.part(0).source.startswith("b.txt.gz:")
    backwards = prepared(write("c.txt", "\n".join(reversed(LINES.split("\n")))))
    assert set(decoded(first.valid)) == set(decoded(renamed.valid)) == set(decoded(backwards.valid))
    assert decoded(prepared("a.txt", seed=1).valid) != decoded(first.valid)


def test_one_long_document_gives_up_windows_and_many_give_up_whole_documents():
    data = prepared(write("a.txt", LINES), max_length=8, sample_by="document")
    assert len(data.valid) == round(0.05 * (len(data.train) + len(data.valid))) > 1
    assert data.train_input.rows == Account(1, 1, 0, {})
    data = prepared(
        write("b.txt", "".join(f"{chr(65 + number // 10)}{chr(75 + number % 10)}" * 8 + "\n" for number in range(40))),
        max_length=12,
    )
    assert len(data.valid) > len(set(data.valid.table["source"].to_pylist()))
    assert not set(data.train.table["source"].to_pylist()) & set(data.valid.table["source"].to_pylist())


def test_the_parts_of_a_conversation_stay_together():
    # Earlier replies are written in another way than the last, so each turn is a part.
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ '!' if m.role == 'assistant' and not loop.last }}")
    rows = [{"messages": [user(f"Q{number}"), assistant("A"), user("more"), assistant("B")]} for number in range(40)]
    data = prepared(jsonl(*rows), build(template=template))
    assert (len(data.train), len(data.valid)) == (38, 2)
    assert data.valid.table["part"].to_pylist() == [1, 2, 1, 2]
    assert data.valid.table["answers"].to_pylist() == [["A", "B"], None, ["A", "B"], None]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 60), max_size=200).filter(lambda each: len(set(each)) > 1), st.integers(0, 9))
def test_duplicates_stay_on_one_side_and_neither_side_is_empty(values, seed):
    hashes = np.array(values, np.uint64)
    held = hold_out(hashes, hashes, seed)
    assert 0 < held.sum() <= max(round(0.05 * len(values)), min(map(values.count, values)))
    assert not set(hashes[held]) & set(hashes[~held])


def test_a_window_that_documents_have_in_common_stays_on_one_side():
    rows = np.repeat(np.arange(100, dtype=np.uint64), 2)
    windows = np.arange(200, dtype=np.uint64)
    windows[:120:2] = 0
    held = hold_out(rows, windows, 42)
    assert held.sum() == 10
    assert not set(windows[held]) & set(windows[~held])
    assert not set(rows[held]) & set(rows[~held])


def test_at_most_two_thousand_examples_are_held_out():
    hashes = np.arange(100_000, dtype=np.uint64)
    assert hold_out(hashes, hashes, 42).sum() == 2000


def test_the_work_is_reused_when_only_training_settings_change(monkeypatch):
    first = prepared(write("a.txt", LINES))
    monkeypatch.setattr(ledger.Ledger, "encode", None)
    again = prepared("a.txt", learning_rate=1e-3, batch_size=2, epochs=1, skip_bad_rows=True)
    assert (again.cache, again.train_input, again.format) == (first.cache, first.train_input, first.format)


def test_a_change_of_content_is_seen_although_size_and_time_are_the_same():
    before = prepared(write("a.txt", LINES))
    stamp = Path("a.txt").stat()
    write("a.txt", LINES.replace("line", "mine"))
    os.utime("a.txt", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after = prepared("a.txt")
    assert decoded(after.train)[0].startswith("mine")
    assert after.train_input.hash != before.train_input.hash


def test_whatever_shapes_the_tokens_has_its_own_cache():
    data = jsonl(*({"question": f"Q{number}", "answer": "A"} for number in range(3)))
    folders = [
        prepared(data).cache,
        prepared(data, build(around="<s> $A")).cache,
        prepared(data, build(template=CHATML)).cache,
        prepared(data, build(template=CHATML.replace("\n", "\n\n"))).cache,
        prepared(data, max_length=100).cache,
        prepared(data, train_on="all").cache,
        prepared(data, prompt="{question}?").cache,
    ]
    assert len(set(folders)) == len(folders)


def test_a_file_that_changes_while_it_is_read_is_refused_and_not_kept_under_its_old_hash(monkeypatch):
    encode = ledger.Ledger.encode
    with monkeypatch.context() as patch:
        patch.setattr(ledger.Ledger, "encode", lambda *args: write("a.txt", LINES.upper()) and encode(*args))
        with pytest.raises(InputError, match="a.txt changed while it was being read"):
            prepared(write("a.txt", LINES))
    assert decoded(prepared(write("a.txt", LINES)).train)[0].startswith("line")


def test_turn_tokens_are_not_new_to_a_run_that_goes_on_from_the_one_that_added_them():
    data = jsonl(*({"question": f"Q{number}", "answer": "A"} for number in range(3)))
    build().save_pretrained("base")
    template = write("chat.jinja", CHATML.replace("<|im_start|>", "<|header|>"))
    tokenizer = load_tokenizer("base", None, Settings(chat_template=template))
    assert prepared(data, tokenizer).format.added_token_ids == [len(build())]
    tokenizer.save_pretrained("final")
    assert prepared(data, load_tokenizer("final", None, Settings())).format.added_token_ids == []


def test_conversations_behind_a_long_text_still_decide_the_format():
    tokenizer = build(template=CHATML)
    files = [write("a.txt", LINES * 11), jsonl({"messages": [user("Q"), assistant("A")]})]
    format = prepared(files, tokenizer, system="Be brief.").format
    assert format == prepared(files[::-1], tokenizer, system="Be brief.").format
    assert (format.kind, tokenizer.decode(format.stop_token_ids)) == ("chat", "<|im_end|></s>")


def test_a_damaged_cache_is_built_again():
    first = prepared(write("a.txt", LINES))
    expected, path = decoded(first.train), first.cache / "train.arrow"
    del first
    path.write_bytes(b"")
    assert decoded(prepared("a.txt").train) == expected


def test_two_at_once_build_once_and_neither_sees_half_of_it():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "result").write_text("whole")

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: (cached("key", build) / "result").read_text(), range(2)))
    assert (results, len(builds)) == (["whole", "whole"], 1)


def test_one_input_is_prepared_in_a_given_format_with_nothing_held_out():
    tokenizer, rows = build(template=CHATML), [{"question": f"Q{number}", "answer": "A"} for number in range(30)]
    valid = jsonl(*rows[:25], name="valid.jsonl")
    data = prepared(jsonl(*rows), tokenizer, valid=valid, system="Be brief.")
    alone = prepare_input(valid, Settings(), tokenizer, data.format)
    assert alone.examples.table.equals(data.valid.table)
    assert alone.input == data.valid_input
