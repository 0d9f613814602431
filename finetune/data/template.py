"""Rendering a chat template, and writing its arguments and the date into it so that it gives the same text anywhere."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError, meta
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from finetune.errors import InputError, first_line

Message = dict[str, Any]

# What a template gets when it asks for today's date: a real one would change the tokens overnight.
DATE = datetime(2026, 1, 1)
_GIVEN = "{# from --template-arg #}"


class Refused(Exception):
    """The template cannot be used on a conversation. `flag` names the check that reports it."""

    def __init__(self, flag: str, detail: str) -> None:
        super().__init__(flag, detail)
        self.flag, self.detail = flag, detail


class Template:
    """Gives the text of `apply_chat_template`, without that method's deep copies of every message."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, args: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map | dict(args)
        try:
            # Some models keep a second template for conversations with tools.
            self.sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])]
            self._compiled = [_compile_jinja_template(pinned(source, {})) for source in self.sources]
        except (TemplateSyntaxError, ValueError) as error:
            raise InputError(
                f"the chat template cannot be used: {first_line(error)}",
                "give --chat-template a working Jinja file",
            ) from error

    def render(self, messages: Sequence[Message], tools: Sequence[Message] = (), prompt: bool = False) -> str:
        """With `prompt`, the text from which inference writes the next reply."""
        try:
            return self._compiled[bool(tools)].render(
                self._variables,
                messages=messages,
                tools=list(tools) or None,
                documents=None,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refused("template-error", first_line(error)) from error

    def attempt(self, messages: Sequence[Message], tools: Sequence[Message] = (), prompt: bool = False) -> str:
        """`render` for probes: empty if the template refuses."""
        try:
            return self.render(messages, tools, prompt)
        except Refused:
            return ""

    def arguments(self) -> set[str]:
        """The names that the template may read, apart from those that Transformers supplies."""
        parse = self._compiled[0].environment.parse
        names = {name for source in self.sources for name in meta.find_undeclared_variables(parse(source))}
        return names - {"messages", "tools", "documents", "add_generation_prompt", *self.tokenizer.special_tokens_map}

    def was_given(self, name: str) -> bool:
        """Whether this argument's default was pinned from the user's own choice."""
        return self.sources[0].partition(_unless_defined(name))[2].startswith(_GIVEN)


def _unless_defined(name: str) -> str:
    return f"{{% if {name} is not defined %}}"


def pinned(source: str, args: Mapping[str, Any], system: Message | None = None, given: Sequence[str] = ()) -> str:
    """`source` with a fixed date, and with `args` and the `system` message as its defaults.

    The arguments in `given` are marked as the user's, for a later run that starts from the saved model.
    """
    # ascii() writes JSON values as Jinja literals, so that the user's text cannot become template code.
    lines = [
        f"{_unless_defined(name)}{_GIVEN * (name in given)}{{% set {name} = {args[name]!a} %}}{{% endif %}}"
        for name in sorted(args)
    ]
    if system:
        lines.append(
            f"{{% if messages[0].role != 'system' %}}{{% set messages = [{system!a}] + messages|list %}}{{% endif %}}"
        )
    if "strftime_now" in source and "macro strftime_now" not in source:
        codes = sorted(set(re.findall(r"%(-?)([aAbBcdDeFHIjmMpRSTuwxXyYzZ])", source)))
        fills = "".join(
            f"|replace('%{unpadded}{code}', {DATE.strftime('%' + code).removeprefix('0' * len(unpadded))!a})"
            for unpadded, code in codes
        )
        lines.append(f"{{% macro strftime_now(format) %}}{{{{ format{fills} }}}}{{% endmacro %}}")
    prelude = "".join(line + "\n" for line in lines)
    return prelude + source.removeprefix(prelude)
