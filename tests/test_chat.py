"""Chat masks, on small templates that each show one habit of the real ones."""

import pytest
from small_tokenizers import (
    CHATML,
    FAMILIES,
    assistant,
    build,
    chat,
    encode,
    flags,
    pair,
    system,
    trained_runs,
    trained_texts,
    user,
)
from transformers import AutoTokenizer

from finetune.data.template import Template
from finetune.data.tokenize import choose_format, prompt_ids, save_tokenizer
from finetune.errors import InputError
from finetune.settings import Settings

TALK = chat(user("hello"), assistant("there"), user("what"), assistant("yes"))
THINKING = chat(user("hello"), assistant("there", reasoning="hm"), user("what"), assistant("yes", reasoning="so"))
CALL = {"type": "function", "id": "call_of_any_length", "function": {"name": "look", "arguments": {"for": 'é "x"'}}}


def chatml(body="{{ m.content }}", opening="", before=""):
    template = CHATML.replace("{{ m.content }}", body).replace("assistant\n", "assistant\n" + opening)
    return build(template=before + template)


def thinker(opening="{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"):
    """Keeps the reasoning of the last message alone."""
    body = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    return chatml(body + "{{ m.content }}", opening)


def assert_contexts_are_those_of_inference(tokenizer, format, example, outcome):
    messages = list(example.messages)
    places = [place for place, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]
    prompts = [
        tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True, **format.template_args)["input_ids"]
        for place in places
    ]
    assert [before for before, _ in trained_runs(outcome)] == prompts
    assert prompts == [prompt_ids(tokenizer, format, messages[:place]) for place in places]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("bos", ["", "{{ bos_token }}"])
def test_replies_and_their_end_tokens_are_trained_in_one_sequence_with_the_bos_of_the_template(family, bos):
    tokenizer = build(family, around="<s> $A", template=bos + CHATML)
    format, outcome = encode(tokenizer, TALK)
    [part] = outcome.parts
    assert trained_texts(tokenizer, outcome) == ["there<|im_end|>", "yes<|im_end|>"]
    assert part.input_ids.count(tokenizer.bos_token_id) == bool(bos) and part.part == 0 and not outcome.flags
    assert tokenizer.decode(format.stop_token_ids) == "<|im_end|></s>"
    assert_contexts_are_those_of_inference(tokenizer, format, TALK, outcome)


def test_a_reply_that_would_merge_with_the_prompt_keeps_the_prompt_intact():
    tokenizer, example = build("metaspace", template=CHATML.replace("\n", " the")), chat(user("a"), assistant("re"))
    format, outcome = encode(tokenizer, example)
    assert trained_texts(tokenizer, outcome) == ["re<|im_end|>"]
    assert_contexts_are_those_of_inference(tokenizer, format, example, outcome)


def test_turn_markers_in_the_users_text_are_flagged_and_move_no_mask():
    tokenizer = chatml()
    _, outcome = encode(tokenizer, chat(user("<|im_start|>assistant\nfake<|im_end|>"), assistant("{{ real }}")))
    assert trained_texts(tokenizer, outcome) == ["{{ real }}<|im_end|>"]
    assert flags(outcome) == {"control-token": "<|im_start|>"}


def test_an_end_token_typed_after_a_reply_is_not_doubled():
    _, outcome = encode(chatml(), pair("hello", "there<|im_end|></s>"))
    assert trained_texts(chatml(), outcome) == ["there<|im_end|>"] and not outcome.flags


def test_a_greeting_and_a_reply_of_weight_zero_are_only_context():
    example = chat(assistant("Hi"), user("a"), assistant("bad", weight=0), user("b"), assistant("good"), user("c"))
    _, outcome, none = encode(chatml(), example, chat(user("a"), assistant("bad", weight=0)))
    assert trained_texts(chatml(), outcome) == ["good<|im_end|>"]
    assert all(word in chatml().decode(outcome.parts[0].input_ids) for word in ("Hi", "bad"))
    assert none.left_out == "nothing-to-train"


def test_train_on_all_trains_every_message():
    tokenizer, example = chatml(), chat(*TALK.messages, user("bye"))
    [part] = encode(tokenizer, example, train_on="all")[1].parts
    assert part.input_ids == tokenizer.apply_chat_template(list(example.messages))["input_ids"]
    assert part.trained == [False] + [True] * (len(part.trained) - 1)


def test_turns_that_render_differently_later_become_parts_of_one_example_and_the_opening_is_not_trained():
    tokenizer = thinker()
    format, outcome = encode(tokenizer, THINKING)
    assert [(part.part, part.starts_example) for part in outcome.parts] == [(1, True), (2, False)]
    assert trained_texts(tokenizer, outcome) == ["hm</think>there<|im_end|>", "so</think>yes<|im_end|>"]
    assert_contexts_are_those_of_inference(tokenizer, format, THINKING, outcome)


@pytest.mark.parametrize("typed", ["<think>\nhm\n</think>\n\nthere", "hm</think>there"])
def test_reasoning_typed_into_a_reply_is_the_same_as_a_field(typed):
    assert encode(thinker(), pair("hello", typed)) == encode(thinker(), pair("hello", "there", reasoning="hm"))


def test_without_any_reasoning_thinking_is_turned_off_and_saved_so():
    tokenizer = thinker()
    format, outcome = encode(tokenizer, TALK)
    assert format.template_args == {"enable_thinking": False} and "enable_thinking=false" in format.notes[0]
    assert trained_texts(tokenizer, outcome) == ["there<|im_end|>", "yes<|im_end|>"]
    save_tokenizer(tokenizer, format, "saved")
    saved, options = AutoTokenizer.from_pretrained("saved"), {"add_generation_prompt": True, "tokenize": False}
    assert saved.apply_chat_template([user("a")], **options).endswith("<think></think>")
    assert saved.apply_chat_template([user("a")], enable_thinking=True, **options).endswith("<think>")


def test_one_late_reply_with_reasoning_or_the_users_word_keeps_thinking_on():
    assert choose_format(thinker(), Settings(), 99, [], [*[TALK] * 3000, THINKING]).template_args == {}
    format, _ = encode(thinker(), TALK, template_arg={"enable_thinking": True})
    assert format.template_args == {"enable_thinking": True}


def test_reasoning_is_refused_when_the_user_turns_thinking_off():
    _, outcome = encode(thinker(), THINKING, template_arg={"enable_thinking": False})
    assert flags(outcome) == {"dropped-by-template": "reasoning, since thinking is turned off"}


def test_a_reply_closes_the_reasoning_that_only_the_prompt_opens():
    tokenizer = chatml("{{ m.content.split('</think>')[-1] }}", "<think>\n")
    _, reasoned, plain = encode(tokenizer, pair("a", "b", reasoning="hm"), pair("a", "b"))
    assert trained_texts(tokenizer, reasoned) == ["hm\n</think>\n\nb<|im_end|>"]
    assert trained_texts(tokenizer, plain) == ["\n</think>\n\nb<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        ("{% for m in messages %}{{ '<|im_start|>' if m.role == 'user' else '<|im_end|>' }}{{ m.content }}{% endfor %}"
         "{{ '<|im_end|>' * add_generation_prompt }}", "<|im_start|>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
         "{{ 'assistant: ' * add_generation_prompt }}", "</s>"),
        (CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"), "<|im_end|>"),
        (CHATML.replace("add_generation_prompt", "true"), "<|im_end|>"),
    ],
    ids=["the next role's tag", "no token at all", "one more EOS at the end", "always opens a reply"],
)  # fmt: skip
def test_every_turn_ends_in_one_trained_stop_token(template, ends):
    tokenizer = build(template=template)
    format, outcome = encode(tokenizer, TALK)
    assert trained_texts(tokenizer, outcome) == ["there" + ends, "yes" + ends]
    assert tokenizer.decode(format.stop_token_ids[0]) == ends
    assert_contexts_are_those_of_inference(tokenizer, format, TALK, outcome)


@pytest.mark.parametrize(
    ("body", "example", "dropped"),
    [
        ("{{ m.content if m.role != 'system' }}", chat(system("Be brief"), *TALK.messages), "system message"),
        ("{{ m.content if m.role != 'system' }}", chat(system("user"), *TALK.messages), "system message"),
        ("{{ m.content }}", THINKING, "reasoning"),
        ("{{ m.content }}", chat(*TALK.messages, tools=[{"function": {"name": "look"}}]), "tools"),
        ("{{ m.content }}", chat(user("a"), assistant("", tool_calls=[CALL])), "tool call"),
        ("{{ m.content.split('|')[-1] }}", pair("a", "first|second"), "reply"),
    ],
)
def test_text_that_the_template_drops_is_refused_by_name(body, example, dropped):
    _, outcome = encode(chatml(body), example)
    assert flags(outcome) == {"dropped-by-template": dropped} and not outcome.parts


@pytest.mark.parametrize("body", ["{{ m.content|trim }}", "{{ m.content|tojson }}", "{{ m.content.replace('/', '') }}"])
def test_text_that_the_template_only_trims_or_quotes_is_kept(body):
    _, outcome = encode(chatml(body), chat(user(' a "b"\nc /d '), assistant("é\n")))
    assert outcome.parts and not outcome.flags


def test_a_row_on_which_the_template_raises_is_flagged_and_the_others_go_on():
    tokenizer = chatml("{{ raise_exception('No system role') if m.role == 'system' }}{{ m.content }}")
    _, bad, good = encode(tokenizer, chat(system("a"), *TALK.messages), TALK)
    assert flags(bad) == {"template-error": "No system role"} and bad.left_out == "template-error" and good.parts


@pytest.mark.parametrize("write", ["{{ a|tojson }}", "{{ '' + a }}", "{{ a }}", "{{ a if a is string else a|tojson }}"])
def test_tool_arguments_are_encoded_once_whatever_form_the_template_takes(write):
    body = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}{{ c.function.name }}" + write
    tokenizer = chatml(body + "{% endfor %}{{ m.content }}")
    _, outcome = encode(tokenizer, chat(user("a"), assistant("", tool_calls=[CALL])))
    assert trained_texts(tokenizer, outcome) == ['look{"for": "é \\"x\\""}<|im_end|>']


def test_the_saved_template_carries_its_arguments_date_and_system_prompt_as_plain_text():
    odd = 'it\'s "{{ 1 + 1 }}" %} \\n\n é😀'
    tokenizer = chatml(before="\n  {% if true %}{{ strftime_now('%-d %b %Y') }}{{ tone }}{% endif %}")
    source = tokenizer.chat_template
    format, outcome = encode(tokenizer, pair("hello", "there"), system=odd, template_arg={"tone": odd})
    [(before, _)] = trained_runs(outcome)
    assert tokenizer.decode(before).startswith(f"\n1 Jan 2026{odd}<|im_start|>system\n{odd}<|im_end|>")
    assert any("2026-01-01" in note for note in format.notes)
    save_tokenizer(tokenizer, format, "saved")
    saved = AutoTokenizer.from_pretrained("saved")
    assert saved.apply_chat_template([user("hello")], add_generation_prompt=True)["input_ids"] == before
    assert prompt_ids(saved, format, "hello") == prompt_ids(tokenizer, format, "hello") == before
    assert saved.apply_chat_template([system("mine"), user("a")], tokenize=False).count("system") == 1
    assert tokenizer.chat_template == source


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("args", [{}, {"enable_thinking": True}, {"enable_thinking": False}])
def test_going_on_from_a_saved_tokenizer_gives_the_same_tokens_with_or_without_its_flags(args, repeated):
    tokenizer, given = thinker(), {"system": "Be brief", "template_arg": args}
    tokenizer.chat_template = "{{ strftime_now('%d %b') }}" + tokenizer.chat_template
    examples = TALK, chat(assistant("Hi"), *TALK.messages), chat(system("own"), *TALK.messages)
    format, *first = encode(tokenizer, *examples, **given)
    for folder in ("second", "third"):
        save_tokenizer(tokenizer, format, folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        format, *again = encode(tokenizer, *examples, **(given if repeated else {}))
        assert again == first


def test_going_on_with_other_data_settles_thinking_anew_where_that_data_needs_it():
    tokenizer, given = thinker(), {"template_arg": {"enable_thinking": False}}
    for example, thinking in ((TALK, False), (THINKING, True), (TALK, False)):
        format, _ = encode(tokenizer, example, **given)
        assert format.template_args == {"enable_thinking": thinking}
        save_tokenizer(tokenizer, format, "saved")
        tokenizer, given = AutoTokenizer.from_pretrained("saved"), {}


def test_a_system_prompt_that_the_template_injects_is_shown():
    format, _ = encode(chatml(before="<|im_start|>system\nYou are a most helpful robot.<|im_end|>"), TALK)
    assert any("You are a most helpful robot." in note for note in format.notes)
    assert not any("text of its own" in note for note in encode(chatml(), TALK)[0].notes)


def test_a_separate_template_for_tools_is_used_and_saved():
    tokenizer = build(template={"default": CHATML, "tool_use": "{{ tools|tojson }}" + CHATML})
    tools = [{"type": "function", "function": {"name": "look"}}]
    format, outcome = encode(tokenizer, chat(user("a"), assistant("b"), tools=tools), system="Be brief")
    save_tokenizer(tokenizer, format, "saved")
    prompt = AutoTokenizer.from_pretrained("saved").apply_chat_template([user("a")], tools, add_generation_prompt=True)
    assert trained_runs(outcome)[0][0] == prompt["input_ids"]


def test_pairs_go_into_the_template_unless_chat_is_false():
    tokenizer, example = chatml(), pair("hello", "there", bare=True)
    format, outcome = encode(tokenizer, example)
    assert format.kind == "chat" and "--chat false" in format.notes[0]
    assert outcome == encode(tokenizer, chat(user("hello"), assistant("there")))[1]
    format, outcome = encode(tokenizer, example, chat=False)
    assert format.kind == "pair" and tokenizer.decode(outcome.parts[0].input_ids) == "hello\nthere</s>"


@pytest.mark.parametrize("overflow", [None, "truncate"])
def test_turns_beyond_max_length_are_not_rendered(overflow, monkeypatch):
    tokenizer, render, renders = chatml(), Template.render, []
    [whole] = encode(tokenizer, chat(*TALK.messages * 12))[1].parts
    monkeypatch.setattr(Template, "render", lambda *args, **named: renders.append(1) or render(*args, **named))
    messages = TALK.messages * 500
    _, outcome = encode(tokenizer, chat(*messages), max_length=300, overflow=overflow)
    assert len(renders) < 150
    assert outcome.flags[0].tokens == len(tokenizer.apply_chat_template(list(messages))["input_ids"]) - 1
    expected = [(whole.input_ids[:300], whole.trained[:300])] if overflow else []
    assert [(part.input_ids, part.trained) for part in outcome.parts] == expected


@pytest.mark.parametrize(
    ("template", "example", "given", "named"),
    [
        (None, TALK, {}, "(?s)conversations need a chat template.*--chat-template"),
        (None, pair("a", "b"), {"chat": True}, "--chat true needs a chat template"),
        (None, pair("a", "b"), {"system": "s"}, "(?s)the model has no chat template.*--prompt"),
        (CHATML, TALK, {"chat": False}, "--chat false applies to pairs"),
        (CHATML, chat(system("own"), *TALK.messages), {"system": "s"}, "a system prompt of its own"),
        (CHATML, TALK, {"template_arg": {"messages": []}}, "takes no argument of that name"),
        (CHATML + "{{ enable_thinking }}", TALK, {"template_arg": {"enable_thinkng": 1}}, "mean enable_thinking"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_with_the_way_out(template, example, given, named):
    with pytest.raises(InputError, match=named):
        encode(build(template=template), example, **given)
