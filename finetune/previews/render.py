"""Fills the templates. Every page is one file that needs no network, and runs no script but its own."""

import hashlib
from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from finetune.previews.tokens import visible
from finetune.terminal import plural

_environment = Environment(
    loader=PackageLoader("finetune.previews"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Subclasses of str are markup of our own.
    finalize=lambda value: visible(value) if type(value) is str else value,
)
_environment.filters |= {
    "plural": plural,
    "number": "{:,}".format,
    "script_hash": lambda script: b64encode(hashlib.sha256(script.encode()).digest()).decode(),
}


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(values)
