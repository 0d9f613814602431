"""`eval`, its metrics, and `compare`."""

import json
import math
import shutil
from pathlib import Path

import pytest
import tiny
import trained
from hypothesis import given, settings
from hypothesis import strategies as st

import finetune
from finetune import InputError, cli
from finetune.model.forward import Forward
from finetune.results import metrics, scoring
from finetune.results.answers import Answer


@pytest.mark.parametrize("name", trained.RUNS)
def test_the_loss_is_the_one_that_the_run_reported(name):
    run = trained.run(name)
    figures = finetune.eval(run.folder)
    assert figures["eval_loss"] == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    rows = tiny.jsonl(figures["output"])
    total = sum(each["loss"] * each["trained_tokens"] for each in rows)
    assert total / figures["trained_tokens"] == pytest.approx(figures["eval_loss"])
    assert rows[1]["source"] in ("valid.txt:2", "rows.jsonl:2")


def test_any_model_is_scored_as_a_run_scores_its_base(capsys):
    run = trained.run("text")
    tiny.data()
    capsys.readouterr()
    assert cli.main(["eval", tiny.folder(), "--valid", "valid.txt", "--precision", "fp32", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["eval_loss"] == pytest.approx(run.metrics["base_eval_loss"], rel=1e-5)
    assert figures["perplexity"] == pytest.approx(math.exp(figures["eval_loss"]))


def test_other_data_is_read_as_the_run_read_its_own_and_its_answers_are_scored():
    run = trained.run("pairs")
    figures = finetune.eval(run.folder / "checkpoint-30", valid=trained.write_rows(), metric="number", output="a.jsonl")
    assert figures["eval_loss"] == pytest.approx(tiny.history(run, "eval_loss")[-1], rel=1e-5)
    size = sum(len(each["answer"]) + 1 for each in trained.ROWS)
    assert figures["bits_per_byte"] == pytest.approx(
        figures["eval_loss"] * figures["trained_tokens"] / size / math.log(2)
    )
    rows = tiny.jsonl("a.jsonl")
    assert [each["reference"] for each in rows] == [f" {each['answer']}" for each in trained.ROWS]
    right = [each["prediction"] == each["reference"] for each in rows]
    assert 0 < figures["accuracy"] == sum(right) / len(rows)
    assert figures["stopped"] == 1


def test_a_long_common_prompt_is_computed_once_for_the_same_losses(monkeypatch):
    folder, widths, call = trained.run("pairs").folder, [], Forward.__call__
    rows = [{**row, "question": "Take this down. " * 6 + row["question"]} for row in trained.ROWS]
    monkeypatch.setattr(Forward, "__call__", lambda *both: widths.append(both[1]["input_ids"].numel()) or call(*both))
    shared = tiny.jsonl(finetune.eval(folder, valid=trained.write_rows(rows=rows), output="a.jsonl")["output"])
    computed = sum(widths)
    monkeypatch.setattr(scoring, "LEAST_SHARED", 2)
    widths.clear()
    apart = tiny.jsonl(finetune.eval(folder, valid="rows.jsonl", output="b.jsonl")["output"])
    assert computed < sum(widths) / 2
    assert [each["loss"] for each in shared] == pytest.approx([each["loss"] for each in apart], rel=1e-4)


def test_a_conversation_is_asked_for_its_last_reply():
    turns = [("user", "Hi"), ("assistant", "one"), ("user", "More"), ("assistant", "two")]
    valid = trained.write_rows(rows=[{"messages": [{"role": role, "content": text} for role, text in turns]}])
    figures = finetune.eval(trained.run("chat").folder, valid=valid, metric="exact", max_new_tokens=2)
    assert [each["reference"] for each in tiny.jsonl(figures["output"])] == ["two"]


def test_a_bad_row_stops_it_unless_it_is_skipped(capsys):
    folder, valid = trained.run("pairs").folder, trained.write_rows(rows=[*trained.ROWS[:2], {"question": "a"}])
    with pytest.raises(InputError, match=r"bad-row.*\n.*rows.jsonl:3"):
        finetune.eval(folder, valid=valid)
    capsys.readouterr()
    finetune.eval(folder, valid=valid, skip_bad_rows=True, json=True)
    out, err = capsys.readouterr()
    assert (json.loads(out)["examples"], json.loads(out)["rows_left_out"]) == (2, 1)
    assert "rows.jsonl:3" in err


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("text", {"metric": "exact"}, "plain text"),
        ("pairs", {"metric": "choice"}, r"nothing to compare.*\n.*rows.jsonl:1"),
        ("pairs", {"metric": "regex", "pattern": "("}, "not a regular expression"),
        ("pairs", {"pattern": "a"}, "--pattern has no effect"),
        ("pairs", {"max_length": 9}, "--max-length has no effect"),
        ("pairs", {"chat": True}, "--chat cannot change"),
        ("pairs", {"output": "."}, "never overwritten"),
    ],
)
def test_settings_that_cannot_work_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        finetune.eval(trained.run(name).folder, **options)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("number", "3 + 4 = 7\n#### 1,200\nQ: 5 more", "1200"),
        ("number", "It is -$3.50.", "-3.5"),
        ("number", "pages 10-20", "20"),
        ("number", "1,2,3", "3"),
        ("number", "none", None),
        ("choice", "B", "B"),
        ("choice", "(C) Vitamin D", "C"),
        ("choice", "A cat is not B. The answer is A because of C", "A"),
        ("choice", "I think D fits. A dog is out.", "D"),
        ("choice", "I'm not sure", None),
        ("regex", "n=1, n=22;", "22"),
    ],
)
def test_each_metric_finds_its_value(name, text, value):
    assert metrics.choose_metric(name, r"n=(\d+)" if name == "regex" else None)(text) == value


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(-(10**30), 10**30))
def test_a_number_has_one_value_however_it_is_written(number):
    metric = metrics.choose_metric("number", None)
    assert {metric(f"so {each}.") for each in (number, f"{number:,}", f"{number}.00")} == {str(number)}


@pytest.mark.parametrize(("text", "correct"), [("9</think>7", True), ("7</think>9", False), ("perhaps 7", False)])
def test_reasoning_is_not_the_answer(text, correct):
    question, answer = metrics.Question(0, [5], "hm</think>7", "7"), Answer(tiny.tokenizer().encode(text), False)
    assert metrics.grade(question, answer, tiny.tokenizer(), metrics.choose_metric("number", None)).correct == correct


def test_compare_shows_what_differs_and_marks_losses_on_other_data(capsys):
    for name in ("text", "qlora", "pairs"):
        shutil.copytree(trained.run(name).folder, Path("runs", name))
    accuracy = finetune.eval("runs/pairs", metric="exact")["accuracy"]
    capsys.readouterr()
    assert cli.main(["compare", "--json"]) == 0
    pairs, qlora, text = json.loads(capsys.readouterr().out)
    assert pairs["loss_group"] != qlora["loss_group"] == text["loss_group"]
    assert (pairs["accuracy"], text["eval_loss"]) == (accuracy, trained.run("text").metrics["eval_loss"])
    finetune.compare()
    assert f"{text['eval_loss']:.4f} [2]" in capsys.readouterr().out
    rows = finetune.compare(["runs/text", "runs/qlora/final"])
    assert [each["settings"] for each in rows] == [{"method": "full"}, {"method": "qlora"}]
    assert "[1]" not in capsys.readouterr().out


def test_compare_takes_a_run_that_has_not_trained_and_refuses_other_folders():
    with pytest.raises(InputError, match="holds none"):
        finetune.compare()
    finetune.preview(**tiny.job())
    assert [(each["status"], each["eval_loss"]) for each in finetune.compare()] == [("previewed", None)]
