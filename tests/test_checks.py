import json
import textwrap
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_jobs import make_job, qa, sums, talk
from small_tokenizers import CHATML, assistant, build, user
from tokenizers import normalizers

from finetune.checks import CHECKS, check_rows, enforce, run_checks, scan
from finetune.checks.__main__ import page
from finetune.checks.answers import _loop
from finetune.errors import InputError

FINE = qa("Say something.", " Something, said at enough length to be no label of any kind, or of any sort at all.")
PROSE = (
    "It was late in the year, and the road that led to the mill had been under water for a week. The miller, who "
    "kept his accounts in a book with a green cover, wrote that nobody came. His daughter took the boat to the "
    "village, and brought back salt, candles and the news that the bridge was gone. They ate by the window, and "
    "spoke of the spring, of the price of flour, and of the men from the coast who had promised to mend the dam."
)
STRICT = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML
FORGETFUL = CHATML.replace("in messages", "in messages if m.role != 'system'")


def case(*rows, **options):
    return list(rows), options


def chat_case(*messages, **options):
    return case(talk("a", "b"), {"messages": messages}, tokenizer=build(template=CHATML), **options)


def lower():
    return build(normalizer=normalizers.Lowercase())


# For each check: data that it must find, the sources that it must name, and data nearly like it that is fine.
CASES = {
    "bad-row": (case(FINE, qa("a", None)), ["data.jsonl:2"], case(FINE, qa("a", "b"))),
    "template-error": (
        case(talk("a", "b"), talk("c", "d", system="e"), tokenizer=build(template=STRICT)),
        ["data.jsonl:2"],
        case(talk("a", "b"), talk("c", "d"), tokenizer=build(template=STRICT)),
    ),
    "dropped-by-template": (
        case(talk("a", "b"), talk("c", "d", system="Be brief."), tokenizer=build(template=FORGETFUL)),
        ["data.jsonl:2"],
        case(talk("a", "b"), talk("c", "d", system="Be brief."), tokenizer=build(template=CHATML)),
    ),
    "lost-text": (
        case("hello", "hello 世界", tokenizer=build("metaspace")),
        ["data.txt:2"],
        case("hello", "hello 世界"),
    ),
    "nothing-to-train": (
        case(qa("a", "b"), qa("z" * 64, "b"), max_length=64, overflow="truncate"),
        ["data.jsonl:2"],
        case(qa("a", "b"), qa("z" * 61, "b"), max_length=64, overflow="truncate"),
    ),
    "too-long": (
        case(qa("a", "b"), qa("z\n", "z" * 62), max_length=64),
        ["data.jsonl:2"],
        case(qa("a", "b"), qa("z\n", "z" * 61), max_length=64),
    ),
    "truncated": (
        case(qa("z\n", "z" * 62), max_length=64, overflow="truncate"),
        ["data.jsonl:1"],
        case(qa("z\n", "z" * 61), max_length=64, overflow="truncate"),
    ),
    "normalised-text": (
        case("hello", "Hello there", valid=["apart"], tokenizer=lower()),
        ["data.txt:2"],
        case("hello", "hello there", valid=["apart"], tokenizer=lower()),
    ),
    "prompt-ends-in-space": (case(qa("Answer: ", "yes")), ["data.jsonl:1"], case(qa("Answer:", " yes"))),
    "control-token": (case("a <|im_start|> b"), ["data.txt:1"], case("a <|im_start| b")),
    "weight-ignored": (
        chat_case(user("c"), assistant("bad", weight=0), user("d"), assistant("e"), train_on="all"),
        ["data.jsonl:2"],
        case(qa([user("c"), assistant("d"), user("e")], "f"), tokenizer=build(template=CHATML), train_on="all"),
    ),
    "untrained-greeting": (
        chat_case(assistant("Hi"), user("c"), assistant("d"), system="Be brief."),
        ["data.jsonl:2"],
        chat_case(assistant("Hi", weight=0), user("c"), assistant("d")),
    ),
    "unused-messages": (
        chat_case(user("c"), assistant("d"), user("Bye")),
        ["data.jsonl:2"],
        chat_case(assistant("Hi"), user("c"), assistant("d"), user("Bye"), train_on="all"),
    ),
    "unused-column": (
        case(FINE, qa("Who?", "Ann") | {"context": "Ann ran."}, qa("Which?", "B") | {"choices": ["x", "y"]}),
        ["data.jsonl:2", "data.jsonl:3"],
        case(FINE | {"input": None}, qa("Ann ran. Who?", "Ann") | {"context": "Ann ran.\n", "id": "7"}),
    ),
    "foreign-eos": (
        case(FINE, qa("a<|eot_id|>", "b"), qa("c", "d<end_of_turn>")),
        ["data.jsonl:2", "data.jsonl:3"],
        case(FINE, qa("a<|eot|id|>", "<end of turn>")),
    ),
    "mojibake": (case(FINE, qa("Drink?", "A cafÃ©")), ["data.jsonl:2"], case(FINE, qa("Drink?", "A café"))),
    "running-text": (
        case(*textwrap.wrap(PROSE, 30)),
        None,
        case(*PROSE.split(". "), *(f"SELECT {n};" for n in range(9)), *(f"Q: {n},\\nA:" for n in range(9))),
    ),
    "duplicates": (case("one", "two", "one", "one"), ["data.txt:3", "data.txt:4"], case("one", "two", "one!")),
    "valid-in-train": (
        case("one", "two", valid=["three", "two"]),
        ["held.txt:2"],
        case("one", "two", valid=["three", "two too"]),
    ),
    "conflicting-answers": (
        case(qa("Capital?", "Paris"), FINE, qa("Capital?", "Lyon"), qa("Capital?", "Nice")),
        ["data.jsonl:3"],
        case(qa("Capital?", "Paris"), qa("Capital?", " paris."), qa("Its capital?", "Lyon")),
    ),
    "degenerate-answer": (
        case(FINE, qa("a", "nan"), qa("b", "Well, " + "and so on, " * 30 + "and s")),
        ["data.jsonl:2", "data.jsonl:3"],
        case(FINE, qa("a", "nano"), qa("b", "0, " * 100), qa("c", PROSE + " Ha ha ha ha ha ha ha ha ha ha ha")),
    ),
    "constant-answer": (
        case(*(qa(f"{n}?", "answer") for n in range(20))),
        ["data.jsonl:1"],
        case(*(qa(f"{n}?", "no" if n < 19 else "yes") for n in range(20))),
    ),
    "warmup-shortened": (case("one", max_steps=10, warmup=100), [], case("one", max_steps=10, warmup=5)),
}


def found(rows, options):
    return {finding.name: finding for finding in run_checks(make_job(rows, **options))}


@pytest.mark.parametrize("name", CHECKS)
def test_each_check_finds_its_problem_and_names_the_lines(name):
    hit, sources, _ = CASES[name]
    finding = found(*hit)[name]
    assert finding.level == CHECKS[name].level
    assert finding.count >= len(finding.rows) and finding.fix
    assert sources is None or [row["source"] for row in finding.rows] == sources
    assert json.loads(json.dumps(asdict(finding))) == asdict(finding)


@pytest.mark.parametrize("name", CHECKS)
def test_no_check_fires_on_a_near_miss(name):
    assert found(*CASES[name][2]) == {}


def flagged_lines(name, lines, **options):
    finding = found(lines, options).get(name)
    return [lines[int(row["source"].split(":")[1]) - 1] for row in finding.rows] if finding else []


def test_mojibake_is_found_in_any_script_and_real_text_is_left_alone():
    real = ["café", "it’s", "Привет", "你好世界", "🎉 yes", "příliš", "5 €", "مرحبا", "über"]
    real += ["NÃO, IRMÃ” disse", "« un café\xa0» ici", "»groß«", "PÅ…", "Âge", "pâté…"]
    garbled = [text.encode().decode("latin-1") for text in real[:9]] + ["itâ€™s", "caf\ufffd"]
    rows = [qa(f"{n}?", text) for n, text in enumerate(real + garbled)]
    assert [row["completion"] for row in flagged_lines("mojibake", rows)] == garbled


def test_struck_out_html_is_not_taken_for_llamas_end_token():
    html = ["Now <s>$5</s> $3", "<s>Wrong</s> Right", 'It was <s class="old"><b>5</b></s>']
    llama = ["The end.</s>", "<s>A whole text.</s>", "<s>[INST] a [/INST] b </s><s>[INST] c [/INST] d"]
    job = make_job(html + llama)
    job.tokenizer.get_added_vocab = dict
    rows = CHECKS["foreign-eos"].detect(job).rows
    assert [row["source"] for row in rows] == ["data.txt:4", "data.txt:5", "data.txt:6"]


def test_this_models_own_end_token_is_not_foreign():
    assert "foreign-eos" not in found(["The end.</s>"], {})


def test_long_answers_conflict_only_when_they_end_in_different_numbers():
    rows = [qa("Story?", PROSE), qa("Story?", PROSE[:200])]
    rows += [qa("Sum?", f"{PROSE}\n#### 1,000"), qa("Sum?", f"{PROSE[:99]} so it is 1000.")]
    rows += [qa("Product?", f"{PROSE}\n#### 5"), qa("Product?", f"{PROSE}\n#### 6")]
    assert found(rows, {})["conflicting-answers"].rows == [
        {"source": "data.jsonl:6", "detail": '"6", but "5" at data.jsonl:5'}
    ]


def test_a_prompt_beside_text_is_reported_unless_the_text_holds_it_or_the_user_chose():
    rows = [{"prompt": "Who?", "text": "Ann did."}, {"prompt": "Why?", "text": "Why? For fun."}]
    options = {"valid": [{"text": "Apart."}]}
    assert flagged_lines("unused-column", rows, **options) == rows[:1]
    assert flagged_lines("unused-column", rows, **options, prompt="", completion="{text}") == []


def test_reasoning_tools_and_untrained_calls_are_checked_like_any_other_text():
    body = "{{ m.reasoning_content }}{{ m.tool_calls|tojson if m.tool_calls }}{{ m.content }}"
    tokenizer = build(template="{{ tools|tojson if tools }}" + CHATML.replace("{{ m.content }}", body))
    call = assistant("", weight=0, tool_calls=[{"name": "look", "arguments": {"for": "cafÃ©"}}])
    rows = [
        {"messages": [user("a"), assistant("b", reasoning="cafÃ© <|eot_id|>")]},
        talk("c", "d") | {"tools": [{"name": "look", "description": "cafÃ©"}]},
        {"messages": [user("e"), call, user("f"), assistant("g")]},
        talk("Can you?", "Yes") | {"tools": [{"name": "look"}]},
        talk("Can you?", "No"),
        {"messages": [user("Odd?"), assistant("Yes", reasoning="One way.")]},
        {"messages": [user("Odd?"), assistant("No", reasoning="Wait, no. " * 40)]},
    ]
    lines = {
        name: [int(row["source"][-1]) for row in each.rows]
        for name, each in found(rows, {"tokenizer": tokenizer}).items()
    }
    assert lines == {"mojibake": [1, 2, 3], "foreign-eos": [1], "conflicting-answers": [7], "degenerate-answer": [7]}
    assert "mojibake" in found([qa("a", "b") | {"reasoning": "cafÃ©"}], {})


def test_the_checks_on_single_rows_are_those_of_a_run_without_the_others():
    job = make_job([FINE, FINE, qa("a", None), qa("b ", "c")], skip_bad_rows=True)
    assert check_rows(job) == [each for each in run_checks(job) if each.name != "duplicates"]
    assert [each.name for each in check_rows(job)] == ["prompt-ends-in-space", "bad-row"]


def test_an_empty_answer_stops_the_run_and_a_zero_does_not():
    [finding] = found([FINE, qa("a", " \n"), qa("b", 0)], {}).values()
    assert (finding.level, [row["source"] for row in finding.rows]) == ("error", ["data.jsonl:2"])


def test_none_is_a_label_among_labels():
    assert found([qa("Who is in 'it rains'?", "None"), qa("Who is in 'Ann runs'?", "Ann")], {}) == {}


def test_questions_and_answers_on_lines_of_their_own_are_running_text():
    lines = [line for n in range(9) for line in (f"Q: What is {n}?", f"A: {n}.", "")]
    assert found(lines, {})["running-text"].count == 9
    assert found(lines, {"sample_by": "paragraph"}) == {}
    assert found([f"A: What is {n}? B: It is {n}." for n in range(9)], {}) == {}


def test_repeated_lines_of_running_text_are_reported_only_once_it_is_allowed():
    lines = ["ROMEO:", "Ay, me,", "no more."] * 5
    assert list(found(lines, {})) == ["running-text"]
    assert list(found(lines, {"allow": ["running-text"]})) == ["duplicates", "running-text"]


def test_only_long_paragraphs_count_as_duplicates():
    lines = ["Exit.", "", PROSE, "", "Exit.", "", PROSE]
    assert flagged_lines("duplicates", lines, sample_by="paragraph") == [PROSE]


def test_the_default_warm_up_is_never_reported():
    assert found(["one"], {"max_steps": 1}) == {}


def test_rows_are_named_rightly_across_slices_windows_and_turns(monkeypatch):
    monkeypatch.setattr(scan, "SLICE_ROWS", 3)
    findings = found([PROSE, "one", PROSE + "Ã©", "one", "Ã©"], {"max_length": 64})
    assert [row["source"] for row in findings["mojibake"].rows] == ["data.txt:3", "data.txt:5"]
    assert findings["duplicates"].rows == [{"source": "data.txt:4", "detail": "same as data.txt:2"}]
    rows = [talk(f"{n}", "a", "b", "Ã©" if n in (2, 7) else "c", "d", "e") for n in range(9)]
    assert flagged_lines("mojibake", rows, tokenizer=build(template=CHATML)) == [rows[2], rows[7]]


def test_every_row_is_counted_though_only_the_first_are_listed():
    finding = found(["Ã©"] * 300, {})["mojibake"]
    assert (finding.count, len(finding.rows)) == (300, 50)


@settings(derandomize=True, deadline=None)
@given(st.text(max_size=50), st.text("abc ,", max_size=20), st.integers(0, 20))
def test_a_loop_is_found_wherever_it_is_cut_off(start, phrase, cut):
    phrase = f"{phrase}x"
    assert _loop(start + phrase * 250 + phrase[:cut]) is not None


def test_an_error_reads_as_a_message_with_its_lines_and_a_fix_that_works():
    rows = [qa("a", "b"), qa("z\n", "z" * 97), qa("z\n", "z" * 77)]
    job = make_job(rows, max_length=64)
    with pytest.raises(InputError) as raised:
        enforce(run_checks(job), job.settings)
    assert str(raised.value) == (
        "2 examples are longer than --max-length 64 and would lose their answers [too-long]\n"
        "  data.jsonl:2 (100 tokens), data.jsonl:3 (80 tokens)\n"
        "  fix: --max-length 100 keeps them whole; --overflow drop leaves them out"
    )
    assert "too-long" not in found(rows, {"max_length": 100})


def test_a_length_beyond_the_models_context_is_never_suggested():
    options = {"max_length": 64, "tokenizer": build(model_max_length=80)}
    assert "--max-length" not in found([qa("a", "b"), qa("z\n", "z" * 97)], options)["too-long"].fix


def test_warnings_stop_only_a_strict_run_and_all_come_at_once():
    job = make_job(["Ã©", "Ã©"])
    enforce(run_checks(job), job.settings)
    with pytest.raises(InputError, match=r"(?s)--allow mojibake\nerror: .*--allow duplicates"):
        enforce(run_checks(job), replace(job.settings, strict=True))
    job = make_job(["Ã©", "Ã©"], strict=True, allow=["mojibake", "duplicates"])
    enforce(run_checks(job), job.settings)


@pytest.mark.parametrize("choice", [{"skip_bad_rows": True, "overflow": "drop"}, {"allow": ["bad-row", "too-long"]}])
def test_accepted_errors_become_notes_and_their_rows_stay_out_and_counted(choice):
    job = make_job([*sums(2), qa("a", None), qa("a", "z" * 99)], max_length=64, strict=True, **choice)
    findings = run_checks(job)
    enforce(findings, job.settings)
    assert [(each.name, each.level, each.count) for each in findings] == [
        ("bad-row", "note", 1),
        ("too-long", "note", 1),
    ]
    assert all("left out" in each.message for each in findings)
    assert job.data.train.table["source"].to_pylist() == ["data.jsonl:1", "data.jsonl:2"]
    assert job.data.train_input.rows.left_out == {"bad-row": 1, "too-long": 1}


def test_a_misspelt_check_is_refused_with_a_suggestion():
    with pytest.raises(InputError, match="did you mean --allow duplicates"):
        run_checks(make_job(["one"], allow=["duplicate"]))


def test_a_second_look_reads_no_data_until_the_data_changes(monkeypatch):
    first = found(["cached Ã©"], {})
    with monkeypatch.context() as patch:
        patch.setattr(scan, "slices", None)
        assert found(["cached Ã©"], {}) == first
        assert found(["cached Ã©"], {"allow": ["mojibake"]})["mojibake"].level == "note"
    assert found(["cached é"], {}) == {}


def test_a_damaged_cache_is_worked_out_again():
    job = make_job(["damaged Ã©"])
    first = run_checks(job)
    [path] = job.data.cache.glob("checks-*")
    path.write_text("{")
    assert run_checks(job) == first


def test_the_manual_lists_the_checks_as_they_are():
    assert (Path(__file__).parents[1] / "docs/checks.md").read_text(encoding="utf-8") == page() + "\n"
