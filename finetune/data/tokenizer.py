"""Loading the tokenizer as the settings describe it, and telling one tokenizer from another."""

import difflib
import json
from pathlib import Path

import xxhash
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from finetune.data.dialect import turn_tags
from finetune.data.template import Template
from finetune.errors import InputError, first_line
from finetune.settings import Settings


def load_tokenizer(location: str, revision: str | None, settings: Settings) -> PreTrainedTokenizerBase:
    """The tokenizer at `location`, with --eos-token and --chat-template applied."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location, revision=revision, trust_remote_code=settings.trust_remote_code
        )
    except Exception as error:  # a damaged tokenizer.json raises a bare Exception
        if "trust_remote_code" in str(error):
            raise InputError(
                f"the tokenizer of {location} comes as Python code, which is not run unless you say so",
                "read that code, then add --trust-remote-code",
            ) from error
        raise _no_tokenizer(location, first_line(error)) from error
    # Given a config and no tokenizer files, Transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise _no_tokenizer(location, "it has no vocabulary")
    _set_eos(tokenizer, settings.eos_token, location)
    if settings.chat_template is not None:
        _set_template(tokenizer, _read_template(Path(settings.chat_template)))
    return tokenizer


def tokenizer_hash(tokenizer: PreTrainedTokenizerBase) -> str:
    """Changes with anything that changes the ids of a text or a conversation, and not with saving and loading."""
    rules, model = {}, ""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # The model comes last, in the order of its ids. Parsing its megabytes would take most of the time.
        head, _, model = backend.to_str().partition(',"model":{')
        rules = json.loads(head + "}")
        # The first two are left over from the last call; the post-processor shows in the sample below.
        for name in ("padding", "truncation", "post_processor"):
            del rules[name]
    described = {
        "rules": rules or [type(tokenizer).__name__, tokenizer.get_vocab()],
        "sample": tokenizer(" A sample,\n1234.")["input_ids"],
        "special": tokenizer.special_tokens_map,
        "template": tokenizer.chat_template,
    }
    return xxhash.xxh3_128_hexdigest((json.dumps(described, sort_keys=True, default=str) + model).encode())


def added_for_template(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The turn tokens that `load_tokenizer` added for --chat-template."""
    return getattr(tokenizer, "added_for_template", [])


def _no_tokenizer(location: str, cause: str) -> InputError:
    return InputError(
        f"no tokenizer could be loaded from {location}: {cause}",
        "check the name, or give --tokenizer a Hub name or folder that has one",
    )


def _set_eos(tokenizer: PreTrainedTokenizerBase, token: str | None, location: str) -> None:
    special = [each.content for each in tokenizer.added_tokens_decoder.values() if each.special]
    if token is None:
        if tokenizer.eos_token_id is None:
            choices = f", such as one of {' '.join(special[:8])}" if special else ""
            raise InputError(
                f"the tokenizer of {location} has no EOS token, so the model could not learn where to stop",
                f"name one of its tokens with --eos-token{choices}",
            )
    elif token in tokenizer.get_vocab():
        tokenizer.add_special_tokens({"eos_token": token})  # as loading the saved tokenizer will
    else:
        choices = " or ".join(difflib.get_close_matches(token, special) or special[:3])
        raise InputError(
            f"--eos-token {token} is not a token of {location}",
            f"use one that it has, such as {choices}" if choices else "use one that it has",
        )


def _set_template(tokenizer: PreTrainedTokenizerBase, source: str) -> None:
    """Also adds the template's turn tokens, except those that the model's own template taught it as plain text."""
    own, tokenizer.chat_template = str(tokenizer.chat_template), source
    known = tokenizer.added_tokens_encoder
    missing = [tag for tag in turn_tags(Template(tokenizer, {})) if tag not in known and tag not in own]
    tokenizer.add_tokens(missing, special_tokens=True)
    tokenizer.added_for_template = missing  # for the format's notes; it is not saved


def _read_template(path: Path) -> str:
    fix = "give --chat-template a UTF-8 Jinja file, such as the chat_template.jinja of a chat model"
    try:
        source = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"--chat-template {path} cannot be read: {first_line(error)}", fix) from error
    if "messages" not in source or path.suffix == ".json":
        raise InputError(f"--chat-template {path} is not a Jinja template that writes out `messages`", fix)
    return source
