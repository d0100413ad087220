"""Splits a command line into a command, its flags, and overrides of the config."""

import argparse
import math
import os
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from input_pipeline.config.section import suggest
from input_pipeline.errors import ConfigError

_DEFAULT_COMMAND = "run"
_OVERRIDE = re.compile(r"--(no)?config\.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


def at_least(low: float, kind: type = int) -> Callable[[str], Any]:
    """Returns an argparse type for numbers from `low` up."""

    def number(text: str) -> Any:
        if not low <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {low}, not {text}")
        return value

    return number


def page_path(text: str) -> str:
    """The argparse type of a page to write. A slip of the hand then replaces no other file."""
    if "://" in text or not text.lower().endswith((".html", ".htm")):
        raise argparse.ArgumentTypeError(f"must be a local path that ends in .html, not {text!r}")
    return os.path.expanduser(text)


def parse(
    argv: Sequence[str], commands: Mapping[str, types.ModuleType]
) -> tuple[types.ModuleType, argparse.Namespace]:
    """Returns the command's module and its flags; `overrides` maps config fields to their text."""
    words = list(argv)
    name = words.pop(0) if words and not words[0].startswith("-") else None
    if name is None:  # It may follow flags.
        loose = [i for i, w in enumerate(words) if w in commands and not _takes_next(words[i - 1])]
        name = words.pop(loose[0]) if loose else _DEFAULT_COMMAND
    if name not in commands:
        raise ConfigError(f"There is no command {name!r}. {suggest(name, commands)}")

    parser = parser_of(name, commands)
    known = re.findall(r"--\w+", parser.format_usage())
    rest, overrides = _take_overrides(words) if "--config" in known else (words, {})
    arguments, unknown = parser.parse_known_args([_underscored(word) for word in rest])
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise ConfigError(f"{name} has no flag {flag}. {suggest(flag, known)}")
    arguments.overrides = overrides
    return commands[name], arguments


def parser_of(name: str, commands: Mapping[str, types.ModuleType]) -> argparse.ArgumentParser:
    """Returns the parser of one command's flags."""
    listing = "\n".join(f"  {key:<9}{module.__doc__}" for key, module in commands.items())
    parser = _Parser(
        prog=f"input-pipeline {name}",
        description=commands[name].__doc__,
        epilog=f"Flags take - or _.\n\ncommands ({_DEFAULT_COMMAND} is the default):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    commands[name].add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print only one JSON object on stdout")
    parser.add_argument(
        "--log_level",
        default="INFO",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        help="what to log on stderr (default: INFO)",
    )
    return parser


def _takes_next(word: str) -> bool:
    """Whether the word after this one may be its value."""
    switches = ("--json", "--help", "--noconfig.")
    return word.startswith("--") and "=" not in word and not word.startswith(switches)


def _underscored(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if flag.startswith("--") else word


def _take_overrides(words: list[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides = [], {}
    while words:
        word = words.pop(0)
        if not (match := _OVERRIDE.match(word)):
            rest.append(word)
            continue
        path, equals, value = word[match.end() :].partition("=")
        if not equals:
            takes_next = words and _takes_next(word) and not words[0].startswith("--")
            value = words.pop(0) if takes_next else str(not match[1])
        overrides[path] = value
    return rest, overrides
