"""Flags and exit codes. The flags are made from each command's dataclass of settings."""

import argparse
import functools
import gc
import io
import json
import operator
import os
import re
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Union, get_args, get_origin

from jsonargparse import ArgumentParser

from finetune import allocator, terminal
from finetune.commands import COMMANDS
from finetune.config import choices, read_config, validated
from finetune.errors import Failure, InputError, Interrupted, suggestion
from finetune.settings import Settings, flag

SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off")


def program() -> None:
    """The whole process. Collecting garbage among the libraries' million objects would double its start and exit."""
    if sys.argv[1:2] == ["run"]:
        allocator.restart_without_caches()
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    sys.exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows has a legacy encoding
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # torch reads it when it is imported
    try:
        argv = list(sys.argv[1:] if argv is None else argv)
        name, values = parse(argv)
        if name == "run":
            from finetune import launch  # it imports torch

            if (processes := launch.processes_wanted(validated(Settings(**values)))) > 1:
                return launch.launch(argv, processes)
        COMMANDS[name].function(**values)
    except Failure as failure:
        terminal.complain("error", str(failure))
        return failure.exit_code
    except Interrupted as stop:
        terminal.say(f"Stopped{', and saved' * stop.saved}. The same command resumes the run.")
        return stop.exit_code
    except KeyboardInterrupt:
        terminal.say("Stopped.")
        return 130
    return 0


def _kinds(each: Field[Any]) -> list[Any]:
    """The types that a setting may have, where a path is text and a Dataset can only come from Python."""
    annotation = str | Sequence[str] if each.metadata["metavar"] == "DATA" else each.type
    union = annotation if get_origin(annotation) in (Union, types.UnionType) else None
    return [kind for kind in (get_args(union) or [annotation]) if get_origin(kind) is not os.PathLike]


def _holds(each: Field[Any], container: type) -> bool:
    return any(get_origin(kind) is container for kind in _kinds(each))


def _parser(name: str) -> ArgumentParser:
    command = COMMANDS[name]
    parser = ArgumentParser(
        prog=f"finetune {name}",
        usage=" ".join(
            ["%(prog)s", *(each.metadata["metavar"] for each in fields(command.options) if not each.kw_only), "[flags]"]
        ),
        description=command.function.__doc__,
        formatter_class=argparse.HelpFormatter,
        exit_on_error=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings, by the flags' names. Flags win.")
    groups = functools.cache(parser.add_argument_group)
    for each in fields(command.options):
        options: dict[str, Any] = {"help": describe(each).replace("%", "%%"), "metavar": placeholder(each)}
        if _holds(each, Mapping) or _holds(each, Sequence):
            options |= {"nargs": "+", "action": "extend"} if each.kw_only else {}
        elif str not in _kinds(each) and not choices(each.type):
            options["type"] = functools.reduce(operator.or_, _kinds(each))
        if bool in _kinds(each):
            options |= {"nargs": "?", "const": True}
        if not each.kw_only:  # only for the help: `_split` takes these out before the parser sees them
            options |= {"nargs": "?", "metavar": placeholder(each).strip("[]. ")}
        groups(each.metadata["group"]).add_argument(flag(each.name) if each.kw_only else each.name, **options)
    return parser


def placeholder(each: Field[Any]) -> str:
    return each.metadata["metavar"] or "|".join(choices(each.type)) or "false"


def describe(each: Field[Any]) -> str:
    shown = each.default is not False and each.default not in (None, (), MISSING)
    return each.metadata["help"] + (f" Default: {each.default}." if shown else "")


def _overview() -> str:
    lines = [f"  {name:<9} {command.function.__doc__}" for name, command in COMMANDS.items()]
    return "\n".join(["usage: finetune COMMAND [flags]", "", *lines, "", "`finetune COMMAND --help` lists its flags."])


def parse(argv: list[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the settings that were given for it."""
    if not argv or argv[0] in ("-h", "--help"):
        terminal.say(_overview())
        raise SystemExit(0 if argv else 2)
    name, *words = argv
    if name not in COMMANDS:
        raise InputError(f"{name} is not a command", suggestion(name, COMMANDS) or f"use {', '.join(COMMANDS)}")
    parser, known = _parser(name), {each.name: each for each in fields(COMMANDS[name].options)}
    words, bare = _split(name, words, known)
    try:
        parsed = parser.parse_args(words, defaults=False).as_dict()
        given = {key: value for key, value in parsed.items() if key == "config" or known[key].kw_only}
        saved = read_config(Path(given.pop("config")), list(known)) if "config" in given else {}
        typed = {key: value for key, value in saved.items() if _is_scalar(known[key]) and str not in _kinds(known[key])}
        saved |= {
            key: parser.parse_args([f"{flag(key)}={value}"], defaults=False)[key]
            for key, value in typed.items()
            if value is not None
        }
    except argparse.ArgumentError as error:
        cause = re.sub(r'Parser key "(\w+)":', lambda match: f"{flag(match[1])}:", str(error).partition("  Source:")[0])
        raise InputError(" ".join(cause.split()), f"see `finetune {name} --help`") from None
    values: dict[str, Any] = {}
    for key, value in [*saved.items(), *given.items()]:
        value = _shaped(known[key], value)
        values[key] = {**values.get(key, {}), **value} if isinstance(value, dict) else value
    return name, _with_positionals(name, bare, known, values)


def _split(name: str, words: list[str], known: dict[str, Field[Any]]) -> tuple[list[str], list[str]]:
    """The flags with their values, and the other words. argparse would give `--base PROMPT` to the switch."""
    flags = {flag(key): each for key, each in known.items() if each.kw_only}
    names = ["--config", "--help", *flags]
    flagged: list[str] = []
    bare: list[str] = []
    taking = ""  # the flag that the next word may belong to
    for place, word in enumerate(words):
        head, equals, _ = word.partition("=")
        each = flags.get(taking)
        if word == "--":
            return flagged, bare + words[place + 1 :]
        if re.fullmatch(r"--[\w-]+", head) or word == "-h":
            if head not in (*names, "-h"):
                raise InputError(
                    f"{name} has no flag {head}", suggestion(head, names) or f"see `finetune {name} --help`"
                )
            flagged.append(word)
            taking = "" if equals else head
        elif taking and not (each and bool in _kinds(each) and word.lower() not in SWITCH_WORDS):
            flagged.append(word)
            taking = taking if each and not _is_scalar(each) else ""
        else:
            bare.append(word)
            taking = ""
    return flagged, bare


def _with_positionals(
    name: str, bare: list[str], known: dict[str, Field[Any]], values: dict[str, Any]
) -> dict[str, Any]:
    for key, each in known.items():
        if each.kw_only:
            continue
        if bare and _is_scalar(each):
            values[key], *bare = bare
        elif bare:
            values[key], bare = bare, []
        elif each.default is MISSING and key not in values:
            raise InputError(f"{name} needs a {placeholder(each)}", f"name it first: finetune {name} runs/NAME")
    if bare:
        raise InputError(
            f"{name} has no place for the word {bare[0]}",
            f"put quotes around text that has spaces; `finetune {name} --help` lists the flags",
        )
    return values


def _is_scalar(each: Field[Any]) -> bool:
    return not _holds(each, Mapping) and not _holds(each, Sequence)


def _shaped(each: Field[Any], value: Any) -> Any:
    """NAME=VALUE words as a mapping, one path as itself, and text only where text was typed."""
    if value is None:
        return None
    items = value if isinstance(value, list) else [value]
    if _holds(each, Mapping):
        pairs = value.items() if isinstance(value, dict) else [_pair(each, str(item)) for item in items]
        return {str(key): _number(item) for key, item in pairs}
    if _is_scalar(each) and str not in _kinds(each):
        return value
    if not all(isinstance(item, str) for item in items) or (_is_scalar(each) and isinstance(value, list)):
        raise InputError(f"{flag(each.name)} must be text, but YAML reads it as {value!r}", "put it in quotes")
    return items[0] if len(items) == 1 and str in _kinds(each) else items


def _pair(each: Field[Any], word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals:
        raise InputError(f"{flag(each.name)} {word} has no value", f"write {flag(each.name)} {word}=VALUE")
    try:
        return key, json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return key, text


def _number(value: Any) -> Any:
    """PyYAML reads 1e-8 as text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]*\d\.?e-?\d+", value) else value
