"""How examples were written out as tokens: what inference must repeat to get the trained behaviour."""

from dataclasses import dataclass, field
from typing import Any

from finetune.data.example import Shape


@dataclass(frozen=True)
class Format:
    """Plain JSON values, so that a run record can hold it."""

    kind: Shape  # "chat" also for pairs that went into the chat template
    max_length: int
    stop_token_ids: list[int]  # every token that ends a trained example or turn, then the model's own
    separator: str = ""  # put after a bare prompt
    system: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # choices made for the user, a sentence each, to be shown
    added_token_ids: list[int] = field(default_factory=list)  # turn tokens that the model has never seen
    given_args: list[str] = field(default_factory=list)  # the template_args that the user set
