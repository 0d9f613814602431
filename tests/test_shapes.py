import json

import pytest
from small_files import bad_rows, examples, jsonl, pairs, reading, texts, write

from finetune.data.example import Example
from finetune.errors import InputError

USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
SCHEMA = {"name": "add", "parameters": {"type": "object"}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1.5, "b": [2]}}}


def one(row, **settings):
    [example] = examples(jsonl(row), **settings)
    return example


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "P", "completion": " C"}, {"prompt": "P", "completion": " C"}),
        ({"Question": "Q", "answer": 4}, {"prompt": "Q", "completion": "4", "bare": True}),
        ({"instruction": "I", "input": "", "output": "O"}, {"prompt": "I", "completion": "O", "bare": True}),
        ({"instruction": "", "input": "N", "output": "O"}, {"prompt": "N", "completion": "O", "bare": True}),
        (
            {"instruction": "I", "input": "N", "output": "O", "text": "all", "system": "S", "reasoning": "R"},
            {"prompt": "I\n\nN", "completion": "O", "system": "S", "reasoning": "R", "bare": True},
        ),
    ],
)
def test_pairs_are_detected_from_the_columns(row, expected):
    assert one(row) == Example("data.jsonl:1", "pair", **expected)


def test_used_and_ignored_columns_are_named():
    rows = reading(
        jsonl({"id": 1, "question": "Q", "answer": "A"}, {"question": "Q", "answer": "A", "system": "S", "x": 1})
    )
    list(rows)
    assert rows.description == "question and answer, with system (ignored: id, x)"


@pytest.mark.parametrize(("answer", "cause"), [(None, "answer is null"), (" ", "answer is empty"), ({}, "an object")])
def test_a_missing_answer_never_becomes_text(answer, cause):
    assert cause in bad_rows(jsonl({"question": "Q", "answer": answer}))["data.jsonl:1"]


def test_templates_put_columns_into_text():
    row = {"My Q": "{a} \\n", "a": 7, "why": "so", "list": [1, "é"]}
    example = one(row, prompt=r"Q: {my q}\n{{{list}}}\\n", completion=" {a}", reasoning="{why}.")
    assert (example.prompt, example.completion) == ('Q: {a} \\n\n{[1, "é"]}\\n', " 7")
    assert (example.reasoning, example.bare) == ("so.", False)


def test_json_in_a_template_needs_no_doubled_braces():
    write("a.jsonl", '{"q": "Q", "n": 1.50}')
    for template in ('{"a": {"b": {n}}}', '{{"a": {{"b": {n}}}}}'):
        assert pairs("a.jsonl", prompt="{q}", completion=template) == [("Q", '{"a": {"b": 1.50}}')]


def test_one_template_leaves_the_other_to_the_columns():
    data = jsonl({"question": "Q", "answer": "A", "reasoning": "R"})
    assert pairs(data, prompt="<{question}>") == [("<Q>", "A")]
    assert pairs(data, completion="<{answer}>") == [("Q", "<A>")]
    assert list(texts(data, completion="{question} {answer}").values()) == ["Q A"]
    assert list(texts(data, prompt="").values()) == ["A"]
    assert examples(data, reasoning="")[0].reasoning == ""


@pytest.mark.parametrize(
    ("templates", "message"),
    [
        ({"prompt": "{qestion}"}, r"did you mean \{question\}"),
        ({"prompt": "{question.__class__}"}, "the columns at data.jsonl:1 are question, answer"),
        ({"prompt": "{question[0]}"}, r"uses \{question\[0\]\}"),
        ({"prompt": "{question:>9}"}, r"uses \{question:>9\}"),
        ({"completion": "answer"}, "--completion names no column"),
        ({"prompt": "question"}, "--prompt names no column"),
    ],
)
def test_a_template_takes_nothing_but_the_names_of_columns(templates, message):
    with pytest.raises(InputError, match=message):
        pairs(jsonl({"question": "Q", "answer": "A"}), **templates)


def test_unknown_columns_get_a_command_that_works():
    data = jsonl({"english": "cat", "french": "chat"})
    with pytest.raises(InputError, match=r"--prompt '\{english\}\\n' --completion '\{french\}'"):
        pairs(data)
    assert pairs(data, prompt=r"{english}\n", completion="{french}") == [("cat\n", "chat")]


def test_openai_and_sharegpt_tool_use_come_out_the_same():
    as_string = {"name": "add", "arguments": json.dumps(CALL["function"]["arguments"])}
    openai = {
        "messages": [
            {"role": "developer", "content": "S"},
            {"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": as_string}]},
            {"role": "tool", "content": {"sum": 3.5}},
            REPLY,
        ],
        "tools": [{"type": "function", "function": SCHEMA}],
    }
    turns = {
        "human": "Hi",
        "function_call": json.dumps(CALL["function"]),
        "observation": '{"sum": 3.5}',
        "gpt": "Hello",
    }
    sharegpt = {
        "conversations": [{"from": speaker, "value": value} for speaker, value in turns.items()],
        "system": "S",
        "tools": json.dumps([SCHEMA]),
    }
    assert one(openai) == one(sharegpt)
    assert one(openai).tools == ({"type": "function", "function": SCHEMA},)
    assert one(openai).messages == (
        {"role": "system", "content": "S"},
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"sum": 3.5}'},
        REPLY,
    )


@pytest.mark.parametrize(
    "reply",
    [
        REPLY | {"reasoning_content": "R"},
        REPLY | {"thinking": "R", "weight": 1},
        REPLY | {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "Hello"}]},
    ],
)
def test_reasoning_is_found_under_each_of_its_names(reply):
    assert one({"messages": [USER, reply]}).messages == (USER, REPLY | {"reasoning": "R"})


def test_conversations_come_in_other_columns_too():
    both = (USER, REPLY, USER, REPLY)
    assert one({"instruction": "Hi", "output": "Hello", "history": [["Hi", "Hello"]]}).messages == both
    assert one({"messages": json.dumps(both)}).messages == both
    assert one({"dialog": both}, completion="{dialog}").messages == both
    assert one({"prompt": "Hi", "chosen": both}, completion="{chosen}").messages == both
    assert one({"prompt": both[:3], "completion": [REPLY]}).messages == (
        USER,
        REPLY | {"weight": 0, "in_prompt": True},
        USER,
        REPLY,
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no assistant turn"),
        ([USER], "no assistant turn"),
        ([USER, REPLY | {"weight": 0}], "every assistant turn has weight 0"),
        ([USER, REPLY | {"train": False}], "every assistant turn has weight 0"),
        ([USER, REPLY | {"weight": 0.5}], "only 0 and 1"),
        ([USER, REPLY | {"content": None}], "message 2 of messages: the assistant's reply is missing or null"),
        ([USER | {"role": "customer"}, REPLY], "its role is 'customer'"),
        ([USER | {"content": ""}, REPLY], "the user's message is empty"),
        ([USER | {"content": [{"type": "image_url"}]}, REPLY], "of type image_url"),
        ([USER, REPLY | {"tool_calls": [{"name": "f", "arguments": "{a"}]}], "arguments string of f is not valid JSON"),
        ([USER, REPLY | {"tool_calls": [{"arguments": {}}]}], "no function name"),
        ([USER, REPLY | {"tool_calls": [{"name": "f", "arguments": {"a": "\ud83d"}}]}], "half of a character"),
        (["Hi", "Hello"], "not an object"),
    ],
)
def test_a_broken_conversation_is_a_bad_row_with_its_cause(messages, cause):
    assert cause in bad_rows(jsonl({"messages": messages}))["data.jsonl:1"]


def test_a_system_prompt_column_is_a_system_prompt():
    assert one({"system_prompt": "Be brief.", "question": "Q", "response": "A"}).system == "Be brief."


def test_the_keys_of_messages_that_are_not_used_are_named():
    rows = reading(jsonl({"messages": [USER | {"name": "Ann"}, REPLY | {"wieght": 0, "refusal": None, "notes": []}]}))
    list(rows)
    assert rows.description == "OpenAI messages (ignored: name in messages, wieght in messages)"


@pytest.mark.parametrize(
    ("name", "content", "fix"),
    [
        ("a.csv", "prompt,chosen,rejected\na,b,c", "--completion '{chosen}'"),
        ("a.jsonl", json.dumps([USER, REPLY]), "single messages"),
        ("a.csv", "What is 1?,one\nWhat is 2?,two", "has no header"),
    ],
)
def test_columns_of_a_known_wrong_kind_get_a_fix_of_their_own(name, content, fix):
    with pytest.raises(InputError, match=fix):
        examples(write(name, content))
