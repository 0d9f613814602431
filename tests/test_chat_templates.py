"""Every template that TRL ships, against the rule: a trained token has the context that inference gives it."""

import json
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
from small_tokenizers import assistant, build, chat, encode, system, trained_runs, user
from transformers import AutoTokenizer

from finetune.data.tokenize import save_tokenizer
from finetune.data.tokenizer import load_tokenizer
from finetune.settings import Settings

if not (trl := find_spec("trl")):
    pytest.skip("needs the templates of trl", allow_module_level=True)
FOLDER = Path(trl.origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "The weather.", "parameters": CITY}}]


def call(city):
    return {"type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}


def result(content):
    return {"role": "tool", "content": content}


CONVERSATIONS = {
    "turns": chat(
        user("Ask-1"), assistant("Say-1"), user("Ask-2"), assistant("Say-2"), user("Ask-3"), assistant("Say-3")
    ),
    "system": chat(system("Rule-1"), user("Ask-1"), assistant("Say-1", weight=0), user("Ask-2"), assistant("Say-2")),
    "reasoning": chat(
        user("Ask-1"), assistant("Say-1", reasoning="Think-1"), user("Ask-2"), assistant("Say-2", reasoning="Think-2")
    ),
    "tool": chat(
        *(user("Ask-1"), assistant("", tool_calls=[call("Malmö")]), result("Rain-1"), assistant("Say-1")),
        *(user("Ask-2"), assistant("Say-2")),
        tools=TOOLS,
    ),
    "two calls": chat(
        *(user("Ask-1"), assistant("Say-1", tool_calls=[call("Oslo"), call("Lima")])),
        *(result("Rain-1"), result("Rain-2"), assistant("Say-2")),
        tools=TOOLS,
    ),
    "reasoned call": chat(
        *(user("Ask-1"), assistant("", reasoning="Think-1", tool_calls=[call("Oslo")])),
        *(result("Rain-1"), assistant("Say-1", reasoning="Think-2")),
        tools=TOOLS,
    ),
}


def spelled(messages, parts, as_json, ids, inline):
    """The messages in one of the forms that a caller of apply_chat_template might use."""
    calls = results = 0
    for message in messages:
        new = {"role": message["role"], "content": message["content"]}
        if (reasoning := message.get("reasoning")) and inline:
            new["content"] = f"<think>\n{reasoning}\n</think>\n\n{new['content']}"
        elif reasoning:
            new |= {"reasoning_content": reasoning, "thinking": reasoning, "reasoning": reasoning}
        for each in message.get("tool_calls", ()):
            calls += 1
            arguments = each["function"]["arguments"]
            function = {
                "name": "get_weather",
                "arguments": json.dumps(arguments, ensure_ascii=False) if as_json else arguments,
            }
            new.setdefault("tool_calls", []).append(
                {"type": "function", "function": function} | ({"id": f"call{calls:05}"} if ids else {})
            )
        if message["role"] == "tool" and ids:
            results += 1
            new |= {"tool_call_id": f"call{results:05}", "name": "get_weather"}
        yield new | ({"content": [{"type": "text", "text": new["content"]}]} if parts else {})


def words(message):
    cities = [each["function"]["arguments"]["city"] for each in message.get("tool_calls", ())]
    return [word for word in (message.get("reasoning"), message["content"], *cities) if word]


def inference(tokenizer, example):
    """(reply, prompt, text with the reply) for each trained reply, in the first form of which nothing is lost."""
    places = [i for i, each in enumerate(example.messages) if each["role"] == "assistant" and each.get("weight") != 0]
    thinks = [False, True] if "<think>" in tokenizer.chat_template else [False]
    for inline, parts, ids, as_json in product(thinks, *[[False, True]] * 3):
        messages = list(spelled(example.messages, parts, as_json, ids, inline))
        options = {"tools": list(example.tools) or None, "tokenize": False}
        try:
            prompts = [
                tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True, **options) for i in places
            ]
            wholes = [tokenizer.apply_chat_template(messages[: i + 1], **options) for i in places]
        except Exception:
            continue
        shown = not example.tools or "get_weather" in prompts[0]
        for since, place, prompt, whole in zip([-1, *places], places, prompts, wholes, strict=False):
            reply = example.messages[place]
            # Behind a prompt that ends in <think>, the model writes reasoning that the template never renders.
            never_rendered = prompt.rstrip().endswith("<think>") and "deepseek" in tokenizer.name_or_path
            shown &= all(word in whole or (never_rendered and "Think" in word) for word in words(reply))
            shown &= all(word in prompt for each in example.messages[since + 1 : place] for word in words(each))
        if shown:
            return list(zip([example.messages[i] for i in places], prompts, wholes, strict=True))
    return None


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    build(around="<s> $A").save_pretrained(folder)
    return str(folder)


def with_template(base, name):
    return load_tokenizer(base, None, Settings(chat_template=FOLDER / f"{name}.jinja"))


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_is_trained_behind_the_prompt_that_the_saved_template_gives_or_truly_cannot_be(base, name):
    tokenizer, saved = with_template(base, name), {}
    for kind, example in CONVERSATIONS.items():
        format, outcome = encode(tokenizer, example)
        if (args := str(format.template_args)) not in saved:
            save_tokenizer(tokenizer, format, folder := f"{name}-{len(saved)}")
            saved[args] = AutoTokenizer.from_pretrained(folder)
        turns = inference(saved[args], example)
        if turns is None:
            assert kind != "turns"
            assert outcome.left_out in ("dropped-by-template", "template-error") and not outcome.parts, kind
            continue
        assert not outcome.flags, kind
        runs = trained_runs(outcome)
        assert [before for before, _ in runs] == [tokenizer.encode(p, add_special_tokens=False) for _, p, _ in turns], (
            kind
        )
        for (_, ids), (reply, prompt, whole) in zip(runs, turns, strict=True):
            trained = tokenizer.decode(ids)
            assert [trained.count(word) for word in words(reply)] == [1] * len(words(reply)), kind
            assert [each for each in ids if each in format.stop_token_ids] == ids[-1:], kind
            assert not any(word in trained for word in ("Ask-", "Rule-", "Rain-", '\\"city', "{'city")), kind
            turn = (prompt + trained).rpartition("Ask-")[2].rpartition("Rain-")[2]
            assert turn.count("<think>") <= 1 and turn.count("<think>") <= turn.count("</think>") <= 1, kind
            if whole.startswith(prompt) and all(word in whole for word in words(reply)):
                assert whole.startswith(prompt + trained) or whole == prompt + tokenizer.decode(ids[:-1]), kind
        apart = sum(
            after[: len(before + ids)] != before + ids
            for (before, ids), (after, _) in zip(runs, runs[1:], strict=False)
        )
        assert len(outcome.parts) == 1 + apart, kind


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("qwen3", {}),
        ("glm4moe", {}),
        ("gemma4_v5", {}),
        ("gptoss", {"two calls": "tool call"}),
        ("qwen2_5", {"reasoning": "reasoning", "reasoned call": "reasoning"}),
        ("smollm3", dict.fromkeys(["tool", "two calls", "reasoned call"], "tool call")),
        ("deepseek_r1_distill", dict.fromkeys(["tool", "two calls", "reasoned call"], "tools")),
        (
            "mistral_nemo",
            {"reasoning": "reasoning", "reasoned call": "reasoning", "two calls": "text beside a tool call"},
        ),
    ],
)
def test_well_known_templates_are_refused_only_for_what_they_drop(base, name, refused):
    tokenizer = with_template(base, name)
    found = {
        kind: flag.detail for kind, example in CONVERSATIONS.items() for flag in encode(tokenizer, example)[1].flags
    }
    assert found == refused


def test_the_training_twins_mark_the_same_tokens_where_they_render_the_same_text(base):
    example, agreed = chat(user("Ask-1"), assistant("Say-1"), user("Ask-2"), assistant("Say-2")), 0
    for name in NAMES:
        if not (twin := FOLDER / f"{name}_training.jinja").exists():
            continue
        tokenizer = with_template(base, name)
        format, outcome = encode(tokenizer, example)
        if len(outcome.parts) > 1 or "strftime_now" in tokenizer.chat_template:
            continue
        try:
            theirs = tokenizer.apply_chat_template(
                list(example.messages),
                chat_template=twin.read_text(),
                return_assistant_tokens_mask=True,
                **format.template_args,
            )
        except Exception:  # it takes content in parts only
            continue
        [part] = outcome.parts
        if theirs["input_ids"][: len(part.input_ids)] != part.input_ids:
            continue
        marked = list(zip(part.input_ids, part.trained, theirs["assistant_masks"], strict=False))
        assert not tokenizer.decode([id_ for id_, ours, twins in marked if ours and not twins]).strip(), name
        # Some twins also mark the newline after a turn, or the opening that inference supplies.
        extra = tokenizer.decode([id_ for id_, ours, twins in marked if twins and not ours])
        supplied = tokenizer.decode(trained_runs(outcome)[0][0]).partition("Ask-1")[2]
        opening = "".join(extra.split())
        assert "".join(supplied.split()).endswith(opening[: len(opening) // 2]), name
        agreed += 1
    assert agreed >= 30
