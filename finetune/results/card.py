"""The README.md of an exported model. It is meant to be published, so it names no path and no data file."""

import json
import re
from typing import Any

import yaml

from finetune.data.escapes import unescape
from finetune.model.method import saved_method
from finetune.results.target import Target
from finetune.terminal import plural


def model_card(target: Target, name: str, figures: dict[str, Any]) -> str:
    base = target.untuned()
    hub_name = base.name if base and base.revision else None
    header = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": hub_name} if hub_name else {}
    facts = {
        "base model": f"{hub_name}, at `{base.revision}`" if base and hub_name else "a local model",
        "method": saved_method(target.origin).name + f", merged into the {figures['base']} weights"
        if target.origin.adapter
        else "full tuning",
        "weights": figures["dtype"],
    }
    if target.run:
        record = target.run.record
        facts["training data"] = plural(record["data"]["train"]["examples"], "example")
        facts["learning rate"] = f"{record['plan']['learning_rate']:g}"
    if not figures["on_sample_text"]:
        facts["eval loss"] = f"{figures['eval_loss']:.4f} ({figures['trained_eval_loss']:.4f} before the export)"
    title = re.sub(r"[^\w. -]", "-", name)
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n",
            "A fine-tuned language model, which `transformers` loads with `from_pretrained`.\n",
            "| | |\n|---|---|",
            *(f"| {label} | {text} |" for label, text in facts.items()),
            f"\n## Prompts\n\n{_prompting(target)}\n",
        ]
    )


def _prompting(target: Target) -> str:
    format = target.origin.trained_with().get("format")
    if not format:
        return "The format that it was trained in is not recorded."
    advice = {
        "chat": "Use `tokenizer.apply_chat_template(messages, add_generation_prompt=True)`.",
        "pair": "Give it a prompt as plain text" + (", with a newline after it." if format["separator"] else "."),
        "text": "It continues plain text.",
    }[format["kind"]]
    if target.settings.prompt:
        # Indented and on one line, the user's text cannot become markup.
        template = json.dumps(unescape(target.settings.prompt), ensure_ascii=False)
        advice += f" Its prompts had this form:\n\n    {template}"
    return advice
