"""Plain text and raw pairs: EOS, BOS, length, the boundary of a pair, and text that the tokenizer damages."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from small_tokenizers import CHATML, FAMILIES, build, encode, flags, pair, text, trained_runs, trained_texts
from tokenizers import AddedToken, normalizers
from transformers import ByT5Tokenizer

from finetune.data import codec
from finetune.data.overflow import windows
from finetune.data.tokenize import prompt_ids
from finetune.errors import InputError

BOS, EOS = 0, 1
quick = settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
WORDS = ["the", "there", "ans", "wer", "0", "12", "?", ":", " ", "  ", "\n", " hello"]
phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)


def bare_ids(tokenizer, content):
    return tokenizer.encode(content, add_special_tokens=False)


@pytest.mark.parametrize("around", ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("line", ["hello there", "hello there</s>", "hello there</s> </s>\n"])
def test_text_ends_in_one_eos_and_has_the_bos_of_inference(around, line):
    tokenizer = build(around=around)
    format, outcome = encode(tokenizer, text(line))
    [part] = outcome.parts
    expected = [BOS] * around.startswith("<s>") + bare_ids(tokenizer, "hello there")
    assert part.input_ids == [*expected, EOS]
    assert part.trained == [False] + [True] * len(expected)
    assert prompt_ids(tokenizer, format, "hello there") == expected
    assert not outcome.flags and format.stop_token_ids == [EOS]


def test_a_typed_bos_is_not_doubled():
    tokenizer = build(around="<s> $A")
    format, line, paired = encode(tokenizer, text("<s>hello"), pair("<s>hello", " there"))
    assert line.parts[0].input_ids.count(BOS) == paired.parts[0].input_ids.count(BOS) == 1
    assert prompt_ids(tokenizer, format, "<s>hello").count(BOS) == 1


def test_the_padding_and_truncation_of_the_tokenizer_change_nothing():
    examples = text("hello"), text("hello there, hello world")
    tokenizer = build(pad_token="</s>", padding_side="left", model_max_length=3)
    tokenizer(["a", "b c d e"], padding=True, truncation=True)
    outcomes = encode(tokenizer, *examples)[1:]
    assert outcomes == encode(build(), *examples)[1:]
    assert all(each.parts[0].input_ids[-1] == EOS and each.parts[0].trained[-1] for each in outcomes)


@quick
@given(count=st.integers(2, 60), limit=st.integers(3, 12), opening=st.sampled_from([[], [-1]]))
def test_windows_train_every_token_once_after_the_token_before_it_or_bos(count, limit, opening):
    ids = list(range(count))
    parts = windows(opening, ids, limit)
    trained = [each for part in parts for each, flag in zip(part.input_ids, part.trained, strict=True) if flag]
    assert trained == (ids if opening else ids[1:])
    for number, part in enumerate(parts, 1):
        body = part.input_ids[len(opening) :]
        assert part.input_ids[: len(opening)] == opening and body == list(range(body[0], body[-1] + 1))
        assert len(part.input_ids) <= limit and not part.trained[0] and part.starts_example and part.part == number
    assert parts[-1].input_ids != [*opening, ids[-1]]


def test_long_text_is_split_with_eos_only_at_its_true_end():
    tokenizer, line = build(around="<s> $A"), "hello there, world. " * 9
    _, outcome = encode(tokenizer, text(line), max_length=16)
    assert len(outcome.parts) > 2 and not outcome.flags and outcome.left_out is None
    assert [each for part in outcome.parts for each in part.input_ids[1:]] == [*bare_ids(tokenizer, line), EOS]
    assert {part.input_ids[0] for part in outcome.parts} == {BOS}


@pytest.mark.parametrize(("example", "overflow"), [(text("x" * 200), "drop"), (pair("x" * 199, "y"), None)])
def test_what_is_too_long_is_left_out_with_the_length_that_fits(example, overflow):
    _, outcome = encode(build(), example, max_length=64, overflow=overflow)
    assert (outcome.parts, outcome.left_out, outcome.tokens_left_out) == ([], "too-long", 201)
    assert [(flag.name, flag.source, flag.tokens) for flag in outcome.flags] == [("too-long", "data:1", 201)]
    assert encode(build(), example, max_length=201, overflow=overflow)[1].parts


def test_truncation_adds_no_eos_counts_what_it_cuts_and_refuses_to_leave_only_a_prompt():
    examples = pair("x" * 10, "z" * 90), pair("x" * 200, "z")
    _, cut, lost = encode(build(), *examples, max_length=64, overflow="truncate")
    assert trained_texts(build(), cut) == ["z" * 54]
    assert (cut.left_out, cut.tokens_left_out, cut.flags[0].tokens) == ("truncated", 37, 101)
    assert (lost.parts, lost.left_out, lost.tokens_left_out) == ([], "nothing-to-train", 202)


@pytest.mark.parametrize("line", ["</s>", ""])
def test_text_without_a_token_to_train_is_flagged(line):
    assert encode(build(), text(line))[1].left_out == "nothing-to-train"


@pytest.mark.parametrize("family", FAMILIES)
@quick
@given(prompt=phrases, completion=phrases)
def test_a_pair_keeps_the_ids_that_inference_gives_its_prompt_and_decodes_to_its_source(family, prompt, completion):
    tokenizer, prompt = build(family, around="<s> $A"), "Q" + prompt
    format, outcome = encode(tokenizer, pair(prompt, completion))
    [(before, trained)] = trained_runs(outcome)
    assert before == tokenizer(prompt).input_ids == prompt_ids(tokenizer, format, prompt)
    assert tokenizer.decode(before[1:] + trained).removeprefix(" ") == prompt + completion + "</s>"
    assert set(flags(outcome)) == ({"prompt-ends-in-space"} if prompt.endswith(" ") else set())
    if (whole := tokenizer(prompt + completion).input_ids)[: len(before)] == before:
        assert before + trained == [*whole, EOS]


def test_a_bare_prompt_gets_a_newline_here_and_at_inference():
    tokenizer = build()
    format, outcome = encode(tokenizer, pair("Why? ", "So.", bare=True))
    [(before, trained)] = trained_runs(outcome)
    assert (tokenizer.decode(before), tokenizer.decode(trained)) == ("Why? \n", "So.</s>")
    assert before == prompt_ids(tokenizer, format, "Why? ") and not outcome.flags


def test_a_raw_pair_keeps_its_system_prompt_and_reasoning():
    tokenizer = build()
    _, outcome = encode(tokenizer, pair("Q:", "A", system="Rule", reasoning="Because"))
    assert tokenizer.decode(outcome.parts[0].input_ids) == "Rule\n\nQ:Because\n\nA</s>"


def test_train_on_all_trains_the_prompt_too():
    _, outcome = encode(build(), pair("hello there", " world"), train_on="all")
    assert outcome.parts[0].trained == [False] + [True] * (len(outcome.parts[0].input_ids) - 1)


@pytest.mark.parametrize(
    ("options", "line", "name", "shown"),
    [
        ({"family": "metaspace"}, "a Snowman ☃ here", "lost-text", "Snowman ☃ here"),
        ({"normalizer": normalizers.Replace("~", "")}, "from 1~9", "lost-text", "~"),
        ({"normalizer": normalizers.BertNormalizer()}, "café", "lost-text", "é"),
        ({"normalizer": normalizers.NFKC()}, "the ﬁnal", "normalised-text", "ﬁ"),
        ({"normalizer": normalizers.Lowercase()}, "Hello", "normalised-text", "Hello"),
        ({"normalizer": normalizers.Replace("\n", " ")}, "a\nb", "normalised-text", r"a\nb"),
        ({}, "stop <|im_end|> here", "control-token", "<|im_end|>"),
    ],
)
def test_damage_is_flagged_wherever_it_is_and_only_lost_text_is_left_out(options, line, name, shown):
    examples = text(line), pair(line, "x"), pair("x", line), text("fine " * 50 + line), text("fine")
    *outcomes, clean = encode(build(**options), *examples)[1:]
    for outcome in outcomes:
        assert list(flags(outcome)) == [name] and shown in flags(outcome)[name]
        assert bool(outcome.parts) == (name != "lost-text")
    assert not clean.flags


@pytest.mark.parametrize("family", FAMILIES)
@quick
@given(st.lists(st.sampled_from([*WORDS, "<s>", "<|im_end|>", "<L>", "<R>", "<R>x"]), max_size=12).map("".join))
def test_cutting_at_control_tokens_changes_no_id(family, content):
    tokenizer = build(family)
    tokenizer.add_tokens([AddedToken("<L>", lstrip=True), AddedToken("<R>", rstrip=True)], special_tokens=True)
    tokenizer.add_tokens([AddedToken("<R>x", normalized=False)])
    assert codec.Codec(tokenizer).encode([content])[0].ids == bare_ids(tokenizer, content)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_huge_text_is_encoded_in_chunks_that_change_no_id_and_hide_no_loss(family, monkeypatch):
    monkeypatch.setattr(codec, "CHUNK", 200)
    tokenizer, content = build(family), "Question: what is the answer?  Yes, there.\n\nhello 12345 " * 99
    assert codec.Codec(tokenizer).encode([content]) == [codec.Coded(bare_ids(tokenizer, content))]
    [unbroken] = codec.Codec(tokenizer).encode(["thereanswer" * 99])
    assert tokenizer.decode(unbroken.ids).strip() == "thereanswer" * 99
    assert encode(build("metaspace"), text(content + "☃" + content))[1].left_out == "lost-text"


def test_a_tokenizer_written_in_python_works_too():
    tokenizer = ByT5Tokenizer()
    _, outcome = encode(tokenizer, pair("Q:", " é"))
    assert trained_runs(outcome) == [(bare_ids(tokenizer, "Q:"), tokenizer.encode(" é"))] and not outcome.flags


@pytest.mark.parametrize(
    ("example", "given_", "named"),
    [
        (text("a b"), {"system": "Be brief."}, "--system would have no effect: the data is plain text"),
        (text("a b"), {"chat": True}, "--chat would have no effect"),
        (text("a b"), {"template_arg": {"a": 1}}, "--template-arg would have no effect"),
        (pair("a", "b"), {"chat": False, "system": "Be brief."}, "--chat false keeps the pairs raw"),
        (pair("a", "b"), {"overflow": "split"}, "--overflow split applies to plain text only"),
        (text("a b"), {"max_length": 1}, "--max-length 1 leaves no token"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(example, given_, named):
    with pytest.raises(InputError, match=named):
        encode(build(template=CHATML), example, **given_)
