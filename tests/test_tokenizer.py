"""Loading a tokenizer with --eos-token and --chat-template, and its hash."""

from pathlib import Path

import pytest
from small_tokenizers import CHATML, FAMILIES, build, encode, pair, text, trained_runs
from tokenizers import normalizers
from transformers import LlamaConfig

from finetune.data.tokenizer import load_tokenizer, tokenizer_hash
from finetune.errors import InputError
from finetune.settings import Settings

FOREIGN = CHATML.replace("<|im_start|>", "<|header|>").replace("<|im_end|>", "<|eot_id|>")


def load(tokenizer, template=None, **settings):
    tokenizer.save_pretrained("model")
    if template:
        Path(settings.setdefault("chat_template", "chat.jinja")).write_bytes(template.encode())
    return load_tokenizer("model", None, Settings(**settings))


def test_eos_token_replaces_the_tokenizers():
    tokenizer = load(build(), eos_token="<|im_end|>")
    format, outcome = encode(tokenizer, text("hello"))
    assert tokenizer.decode(outcome.parts[0].input_ids) == "hello<|im_end|>"
    assert tokenizer.decode(format.stop_token_ids) == "<|im_end|>"


@pytest.mark.parametrize(
    ("options", "given", "named"),
    [
        ({"eos_token": None}, {}, "(?s)has no EOS token.*--eos-token"),
        ({}, {"eos_token": "<|im_ned|>"}, r"(?s)is not a token.*<\|im_end\|>"),
        ({}, {"chat_template": "missing.jinja"}, "missing.jinja cannot be read"),
        ({}, {"template": "{% for m in messages %}"}, "the chat template cannot be used"),
        ({}, {"template": "Some notes."}, "is not a Jinja template"),
    ],
)
def test_a_bad_eos_token_or_template_is_refused(options, given, named):
    with pytest.raises(InputError, match=named):
        load(build(**options), **given)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_folder_without_a_usable_tokenizer_is_refused(damaged):
    LlamaConfig().save_pretrained("model")
    if damaged:
        Path("model/tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="(?s)no tokenizer could be loaded from model.*--tokenizer"):
        load_tokenizer("model", None, Settings())


def test_turn_tokens_that_the_tokenizer_lacks_are_added_and_named():
    tokenizer = load(build(), FOREIGN)
    format, outcome = encode(tokenizer, pair("hello", "there"))
    assert format.added_token_ids == list(range(len(build()), len(build()) + 2))
    assert any("<|header|> <|eot_id|>" in note for note in format.notes)
    assert trained_runs(outcome)[0][1][-1] == format.stop_token_ids[0] == tokenizer.convert_tokens_to_ids("<|eot_id|>")
    assert tokenizer.decode(trained_runs(outcome)[0][1], skip_special_tokens=True) == "there"


def test_tags_that_the_models_own_template_writes_as_text_stay_text():
    assert len(load(build(template=FOREIGN), "Hello. " + FOREIGN)) == len(build())


def test_a_template_saved_on_windows_is_the_same_template():
    windows = load(build(), "\ufeff" + FOREIGN.replace("\n", "\r\n"))
    assert tokenizer_hash(windows) == tokenizer_hash(load(build(), FOREIGN))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_hash_survives_use_saving_and_loading(family):
    tokenizer = load(build(family, around="<s> $A", pad_token="</s>"), FOREIGN, eos_token="<|im_end|>")
    before = tokenizer_hash(tokenizer)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=2)
    assert tokenizer_hash(tokenizer) == tokenizer_hash(load(tokenizer)) == before


def test_the_hash_changes_with_anything_that_changes_the_ids():
    changes = [{}, {"family": "metaspace"}, {"around": "<s> $A"}, {"template": CHATML}, {"eos_token": "<|im_end|>"}]
    changes.append({"normalizer": normalizers.NFKC()})
    assert len({tokenizer_hash(build(**each)) for each in changes}) == len(changes)
