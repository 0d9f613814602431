import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from small_files import bad_rows, examples, pairs, reading, texts, write

from finetune.data import json_files
from finetune.data.escapes import not_a_newline, unescape
from finetune.data.rows import MAX_ROW_CHARACTERS
from finetune.errors import InputError

quick = settings(
    derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
cells = st.text(st.sampled_from("ab7 ,;|\t\n\"'\\{}[]é\u2028😀"), max_size=8).filter(str.strip)
tables = st.lists(st.tuples(cells, cells), min_size=1, max_size=5)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_text_lines_keep_their_numbers_whatever_ends_them(name, end):
    write(name, end.join(["\ufeffone\\ntwo", "", " \t", "  three\u2028four\x0c\x85five", "\ufeffsix"]))
    assert texts(name) == {f"{name}:1": "one\ntwo", f"{name}:4": "  three\u2028four\x0c\x85five", f"{name}:5": "six"}


def test_text_is_sampled_by_paragraph_or_document():
    write("a.txt", "\none\ntwo\n \n\nthree\n\n")
    assert texts("a.txt", sample_by="paragraph") == {"a.txt:2": "one\ntwo", "a.txt:6": "three"}
    assert texts("a.txt", sample_by="document") == {"a.txt:2": "one\ntwo\n \n\nthree"}


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv", "a.json"])
@pytest.mark.parametrize(("encoding", "line"), [("cp1252", ":2"), ("utf-16", ":1"), ("utf-16-le", ":2")])
def test_another_encoding_is_refused_until_it_is_named(name, encoding, line):
    write(name, ('["text",\n"café"]' if name == "a.json" else "text\ncafé").encode(encoding))
    with pytest.raises(InputError, match=f"{name}{line} is not utf-8 text(.|\n)*--encoding"):
        texts(name)
    assert texts(name, encoding=encoding)[f"{name}:2"] == "café"


def test_utf_16_without_a_mark_is_not_taken_for_utf_8():
    with pytest.raises(InputError, match="NUL characters(.|\n)*--encoding"):
        texts(write("a.txt", "plain".encode("utf-16-le")))


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(InputError, match="not a text encoding"):
        texts(write("a.txt", "one"), encoding=encoding)


def test_only_backslashes_before_an_n_are_escapes():
    assert unescape(r"a\nb \\n \\\n \t \\ \frac") == "a\nb \\n \\\n \\t \\\\ \\frac"


@pytest.mark.parametrize(
    "line",
    [r"\nabla f", r"a \neq b", r"C:\temp\new", r"C:\new\file", r"$\nu$", r"\alpha + \nu", r"D:\My Files\notes.txt"],
)
def test_latex_and_paths_need_a_choice_of_escapes(line):
    write("a.txt", f"fine\n{line}")
    with pytest.raises(InputError, match=r"a.txt:2 holds(.|\n)*--escapes none.*--escapes newline"):
        texts("a.txt")
    assert texts("a.txt", escapes="none")["a.txt:2"] == line
    assert texts("a.txt", escapes="newline")["a.txt:2"] == line.replace("\\n", "\n")


@pytest.mark.parametrize(
    "line",
    [
        r"Q:\nWhy",
        r"A:\nyes\nno",
        r"x\nequal",
        r"d) 4\ne) 5",
        r"\\nabla",
        r"if a:\n\tb\nelse",
        r"$5\ni paid $6",
        r"C:\nno",
    ],
)
def test_an_ordinary_newline_needs_no_choice(line):
    assert not_a_newline(line) is None


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_values_stay_as_typed(name):
    typed = ["1.50", "1e3", "7", '"007"', '"NA"', "true", '"2024-01-02T00:00"', "12345678901234567890123"]
    rows = [f'{{"question": "q", "answer": {each}}}' for each in typed]
    write(name, "\n".join(rows) if name == "a.jsonl" else f"[{','.join(rows)}]")
    assert [answer for _, answer in pairs(name)] == [each.strip('"') for each in typed]


@quick
@given(tables, st.sampled_from([None, 1]), st.integers(1, 40), st.booleans())
def test_a_json_array_gives_its_rows_and_their_lines_wherever_it_is_cut(monkeypatch, rows, indent, chunk, nested):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    value = [{"question": question, "answer": answer, "id": -1.5e-7} for question, answer in rows]
    text = json.dumps({"n": 1.25e30, "test": [{}], "rows": value, "z": True} if nested else value, indent=indent)
    found = examples(write("a.json", text), field="rows" if nested else None)
    assert [(each.prompt, each.completion) for each in found] == rows
    lines = [number - 1 for number, line in enumerate(text.split("\n"), 1) if '"question"' in line]
    assert [each.source for each in found] == [f"a.json:{n}" for n in (lines if indent else [1] * len(rows))]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a"}\n\n{"Text ": "b"}\n',
        '\ufeff[{"text": "a"},\r\n{"text": "b"},\r\n]',
        '{\n "text": "a"\n}\n{\n "text": "b"\n}',
        '{"text": "a"},\n{"text": "b"}',
        '["a", "b"]',
    ],
)
def test_json_is_read_by_its_content_and_not_its_name(name, content):
    assert [each.text for each in examples(write(name, content))] == ["a", "b"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_every_bad_json_line_is_flagged_and_the_rest_are_read(name):
    lines = {
        '{"text": "a"': "ends too soon",
        '{"txet": "a"}': "the column text is missing",
        '{"text": "fine"}': None,
        '{"text": "a",}': "a comma stands before }",
        '{"text": "a", "text": "b"}': "stands twice",
        '{"text": "a", "TEXT": "b"}': "two columns are named text",
        '{"text": "a"} {"text": "b"}': "more follows",
        '{"text": null}': "text is null",
        "{}": "the column text is missing",
        '{"text": NaN}': "text is null",
        '{"text": ["a"]}': "text is a list",
        '{"text": "\\ud83d"}': "half of a character",
        '{"text": "a", "x": ' + "[" * 64 + "]" * 64 + "}": "nested deeper",
        "[" * 100_000: "nested deeper",
        '{"text": ' + "9" * 5000 + "}": "too many digits",
        "7": "not an object",
    }
    found = bad_rows(write(name, "\n".join(lines)))
    assert len(found) == len(lines) - 1
    for number, cause in enumerate(lines.values(), 1):
        assert cause is None or cause in found[f"{name}:{number}"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"}\n{"text": "b"}]', "a.json:3 is not valid JSON: Expecting ','"),
        ('[\n{"text": "a"},\n{"text":\n oops}]', "a.json:4 is not valid JSON"),
        ('[\n{"text": "a"}', "ends too soon"),
        ("[" * 100_000, "nested deeper"),
        ('```json\n[{"text": "a"}]\n```', "Markdown fence"),
        ('{"rows": [{"text": "a"}]}', "add --field rows"),
    ],
    ids=lambda value: value[:20],
)
def test_a_json_file_that_cannot_be_read_on_is_refused_with_its_line(content, message):
    with pytest.raises(InputError, match=message):
        texts(write("a.json", content))


def test_a_wrong_field_lists_the_right_ones():
    with pytest.raises(InputError, match="keys with arrays are rows"):
        texts(write("a.json", '{"name": "x", "rows": []}'), field="row")


@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "ok\n%s\nok"), ("a.jsonl", '"ok"\n"%s"\n"ok"'), ("a.csv", "text\n%s\nok")]
)
def test_a_row_over_the_size_limit_is_a_bad_row(name, form):
    assert list(bad_rows(write(name, form % ("x" * (MAX_ROW_CHARACTERS + 1))))) == [f"{name}:2"]


@quick
@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]))
def test_a_table_gives_back_what_a_csv_writer_was_given(rows, delimiter, end):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end).writerows([("question", "answer"), *rows])
    found = examples(write("a.csv", file.getvalue()))
    assert [(each.prompt, each.completion) for each in found] == rows
    starts = [2 + sum(1 + "".join(row).count("\n") for row in rows[:place]) for place in range(len(rows))]
    assert [each.source for each in found] == [f"a.csv:{line}" for line in starts]


@pytest.mark.parametrize(
    "content",
    [
        "question,answer\nA,007\nB,NA\nC,1.50\n",
        "\ufeffsep=;\r\n Question ;ANSWER;;\r\nA;007;;\r\n;;;\r\nB;NA;;\r\nC;1.50\r\n",
        "My questions, by me\nExported today,\n\nquestion,answer\nA,007\nB,NA\nC,1.50",
        'question, answer\nA, 007\nB, "NA"\nC, 1.50',
        ",question,answer\n0,A,007\n,question,answer\n0,B,NA\n1,C,1.50",
        "```csv\nquestion,answer\nA,007\nB,NA\nC,1.50\n```",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_examples(content):
    assert pairs(write("a.csv", content)) == [("A", "007"), ("B", "NA"), ("C", "1.50")]


def test_every_line_of_a_table_is_counted():
    rows = list(reading(write("a.csv", "Title\n\nquestion,answer\nA,B\n,\n")))
    assert [getattr(row, "reason", "example") for row in rows] == ["heading", "blank", "example", "blank"]


def test_a_completion_keeps_its_leading_space_and_tsv_its_quotes():
    assert pairs(write("a.csv", "prompt,completion\nCapital:, Paris")) == [("Capital:", " Paris")]
    assert pairs(write("a.tsv", 'prompt\tcompletion\n"No," he said\t5" wide')) == [('"No," he said', '5" wide')]


def test_an_ambiguous_table_is_never_guessed_at():
    found = bad_rows(write("a.csv", 'question,answer\nOne, two?,three\n"a"b,c\nalone\nfine,yes'))
    assert list(found) == ["a.csv:2", "a.csv:3", "a.csv:4"]
    assert "in quotes" in found["a.csv:2"]
    for content, message in {
        'question,answer\na,"open\nb,c\nd,e': "a.csv:2 opens a quoted cell",
        "question,answer,Answer\na,b,c": "two columns named answer",
        "id,kind,body\n1,text,hello\n2,text,there": "no known shape: id, kind, body",
    }.items():
        with pytest.raises(InputError, match=message):
            pairs(write("a.csv", content))


def test_a_quote_that_spans_whole_rows_of_a_tsv_never_joins_them_silently():
    found = bad_rows(write("a.tsv", 'question\tanswer\nBegin\t"Friends,\nGo on\tlend me your ears."\nfine\tyes'))
    assert list(found) == ["a.tsv:2"] and "joins lines" in found["a.tsv:2"]
    assert pairs(write("b.tsv", 'question\tanswer\nCode?\t"if a:\n\tb()"\nPoem?\t"One\ntwo"')) == [
        ("Code?", "if a:\n\tb()"),
        ("Poem?", "One\ntwo"),
    ]
