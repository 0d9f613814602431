import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from small_jobs import make_job, qa, sums, talk
from small_tokenizers import CHATML, FAMILIES, build

from finetune.checks import enforce, run_checks
from finetune.data.collate import Layout
from finetune.errors import InputError
from finetune.files import write_atomically
from finetune.previews import show_preview, write_previews
from finetune.previews.tokens import Piece, Speller, abridge, visible

FLAT, PADDED = Layout(flat=True, max_tokens=128), Layout(flat=False, max_tokens=128)
SPELLER_TOKENIZER = build()


def written(job, name, layout=FLAT):
    write_previews(Path("run"), job, run_checks(job), layout)
    return [json.loads(line) for line in Path("run", name).read_text(encoding="utf-8").splitlines()]


def screen(job, capsys, examples=True):
    show_preview(job, run_checks(job), examples)
    return "".join(capsys.readouterr())


def test_a_sample_holds_the_whole_example_and_what_is_trained():
    job = make_job([qa("Say 世界\u2028\n", "世界 , 🎉\x9b")])
    [line] = written(job, "preview_samples.jsonl")
    assert (line["source"], line["decoded_labels"]) == ("data.jsonl:1", "世界 , 🎉\x9b</s>")
    assert line["decoded_input"] == "Say 世界\u2028\n世界 , 🎉\x9b</s>"
    assert line["tokens"] == job.tokenizer.convert_ids_to_tokens(line["input_ids"])
    prompt = len(job.tokenizer.encode("Say 世界\u2028\n"))
    assert line["labels"] == [-100] * prompt + line["input_ids"][prompt:]
    assert line["input_len"] == len(line["input_ids"])


@pytest.mark.parametrize(("wanted", "count"), [(8, 8), (0, 0), (500, 150), ("all", 150)])
def test_the_samples_are_the_first_examples(wanted, count):
    lines = written(make_job(sums(150), preview_samples=wanted), "preview_samples.jsonl")
    assert [line["source"] for line in lines] == [f"data.jsonl:{number + 1}" for number in range(count)]


def test_windows_are_numbered():
    lines = written(make_job(["z" * 100], max_length=40), "preview_samples.jsonl")
    assert [(line["source"], line["part"]) for line in lines] == [("data.txt:1", part) for part in (1, 2, 3)]


@pytest.mark.parametrize("layout", [FLAT, PADDED])
@pytest.mark.parametrize(("name", "step"), [("preview_first_batch.jsonl", 1), ("preview_step_5.jsonl", 5)])
def test_a_batch_file_holds_its_step_at_the_places_that_it_gives(layout, name, step):
    job = make_job(sums(40), step=5)
    lines = written(job, name, layout)
    assert [line["source"] for line in lines] == [f"data.jsonl:{each + 1}" for each in job.plan.examples_of(step)]
    assert [line["batch_item"] for line in lines] == list(range(16))
    for number in {line["micro_batch"] for line in lines}:
        members = [line for line in lines if line["micro_batch"] == number]
        parts = [job.data.train.part(int(line["source"].split(":")[1]) - 1) for line in members]
        tensor = layout.collate(parts)["input_ids"]
        for line in members:
            assert line["shape"] == list(tensor.shape)
            assert tensor[line["row"], line["start"] :][: line["input_len"]].tolist() == line["input_ids"]


@pytest.mark.parametrize("step", [0, 10])
def test_a_step_outside_the_run_is_refused_before_anything_is_written(step):
    with pytest.raises(InputError, match="from 1 to 9"):
        write_previews(Path("run"), make_job(sums(40), step=step), [], FLAT)
    assert not Path("run").exists()


def test_a_write_that_fails_half_way_leaves_the_old_file():
    write_atomically(Path("file"), "old")
    with pytest.raises(ZeroDivisionError):
        write_atomically(Path("file"), (str(1 / each) for each in (1, 0)))
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("file", "old")]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd")))
def test_pieces_spell_any_text_in_whole_characters(text):
    ids = np.array(SPELLER_TOKENIZER.encode(text), int)
    pieces = Speller(SPELLER_TOKENIZER).pieces(ids, ids)
    assert "".join(piece.text for piece in pieces) == visible(text)
    assert [each for piece in pieces for each in piece.ids] == ids.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_keep_their_spaces_in_every_family_of_tokenizer(family):
    tokenizer = build(family)
    ids = np.array(tokenizer.encode("hello  there 12\n\nworld") + [tokenizer.eos_token_id])
    pieces = Speller(tokenizer).pieces(ids, ids)
    assert "".join(piece.text for piece in pieces).removeprefix(" ") == "hello  there 12\n\nworld</s>"
    assert [piece.text for piece in pieces if piece.special] == ["</s>"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=80), st.integers(4, 40))
def test_abridging_keeps_the_ends_and_counts_what_it_leaves_out(trained, most):
    pieces = [Piece("x", (1, 2), 2 * place, each, False) for place, each in enumerate(trained)]
    shown = abridge(pieces, most)
    assert sum(isinstance(each, Piece) for each in shown) == min(most, len(pieces))
    assert sum(each if isinstance(each, int) else 2 for each in shown) == 2 * len(pieces)
    assert (shown[0], shown[-1]) == (pieces[0], pieces[-1])


def test_the_screen_tells_trained_from_untrained_without_colour(capsys):
    text = screen(make_job([qa("Two  words\n", " a\tb \x1b[2J[red]")]), capsys)
    assert "  context ┊ Two··words↵\n  trained ┃ ·a→b \\x1b[2J[red]</s>\n" in text
    assert "\x1b" not in text


def test_the_screen_accounts_for_every_row_and_shows_facts_and_notes(capsys):
    job = make_job([*sums(3), qa("a", None)], skip_bad_rows=True)
    job.data.format.notes.append("A choice was made.")
    text = screen(job, capsys, examples=False)
    assert "4 rows read = 3 trained + 1 left out (1 bad-row)" in text
    assert f"{job.data.train.lengths.sum()} tokens read" in text
    assert "model      a small one" in text and "A choice was made." in text
    assert "┃" not in text


def test_long_conversations_fit_one_screen(capsys):
    rows = [talk(*(f"{row} {turn} " + "世界 word " * 20 for turn in range(10))) for row in range(20)]
    lines = screen(make_job(rows, tokenizer=build(template=CHATML)), capsys).split("warning")[0].splitlines()
    assert len(lines) <= 32 and max(map(cell_len, lines)) <= 100
    assert any("tokens of other turns" in line for line in lines)


def test_the_screen_shows_the_step_that_was_asked_for(capsys):
    job = make_job(sums(40), step=4)
    assert screen(job, capsys).splitlines()[1].startswith(f"data.jsonl:{job.plan.examples_of(4)[0] + 1} ")


def test_each_finding_is_printed_once(capsys):
    job = make_job([qa("a", "b"), qa("a", "b"), qa("a", None)])
    with pytest.raises(InputError) as raised:
        enforce(run_checks(job), job.settings)
    text = screen(job, capsys) + str(raised.value)
    assert (text.count("[duplicates]"), text.count("[bad-row]")) == (1, 1)
