"""The speaker, language and token tables of the speech recipe."""

import collections
import json
from collections.abc import Mapping, Sequence
from typing import Any

from input_pipeline.config.speech import IdsConfig
from input_pipeline.errors import ConfigError, printable
from input_pipeline.formats import text
from input_pipeline.storage import local
from input_pipeline.storage.files import Files, absolute
from input_pipeline.storage.urls import is_remote, shown
from input_pipeline.transforms.speech_tokens import default_tokens

VERSION = 1
_TABLES = ("speakers", "languages", "tokens")
_BYTES = 256
_MAX_ID = 2**30 - 2 * _BYTES  # A language's tokens, at twice its id, must fit in int32.

Table = dict[str, int]


def resolve(
    config: IdsConfig, speakers: Sequence[str], languages: Sequence[str], files: Files
) -> dict[str, Table]:
    """Returns the three tables: as supplied, or else as in `config.file` with new names added."""
    kept = _kept(config.file, files)
    tables = {}
    for name, found in [("speakers", speakers), ("languages", languages)]:
        tables[name] = _supplied(getattr(config, name), name, files) or _grown(kept[name], found)
    tokens = _supplied(config.tokens, "tokens", files) or kept["tokens"]
    tables["tokens"] = _completed(tokens, tables["languages"], is_supplied=bool(config.tokens))
    for name in _TABLES:
        for key, number in kept[name].items():
            if tables[name].get(key) != number:
                raise ConfigError(
                    f'config.ids.{name} does not give "{printable(key)}" the id {number}, which it '
                    f"has in {config.file}. Keep that id, or start anew with another ids.file."
                )
    return tables


def keep(config: IdsConfig, tables: Mapping[str, Table], files: Files) -> None:
    """Writes the tables to `config.file`, if that is set and they have grown."""
    if config.file and tables != _kept(config.file, files):
        if is_remote(config.file):
            raise ConfigError(
                f"config.ids.file={shown(config.file)} lacks some ids, and only a local "
                "file can be written. Run once with a local copy, and then upload that."
            )
        content = json.dumps({"version": VERSION, **tables}, indent=1, ensure_ascii=False)
        local.write_text(absolute(config.file), content + "\n")


def vocab_size(tokens: Table) -> int:
    """Returns one more than the largest token id."""
    return max(tokens["byte_offset"] + _BYTES, *(number + 1 for number in tokens.values()))


def _grown(table: Table, names: Sequence[str]) -> Table:
    first = max(table.values(), default=-1) + 1
    new = (name for name in names if name not in table)
    return table | {name: i for i, name in enumerate(new, first)}


def _completed(tokens: Table, languages: Table, is_supplied: bool) -> Table:
    defaults = default_tokens(languages, tokens.get("byte_offset", 1))
    missing = sorted(defaults.keys() - tokens.keys() - {"pad", "byte_offset"})
    if is_supplied and missing and any(key.startswith("<") for key in tokens):
        raise ConfigError(f"config.ids.tokens has no id for {printable(missing[0])}. Add one.")
    for key in tokens:
        if not (key in defaults or key.startswith("<")):
            raise ConfigError(
                f'config.ids.tokens has "{printable(key)}". '
                'Its keys are "pad", "byte_offset", and tags such as "<en>" and "</en>".'
            )
    table = defaults | tokens
    first = table["byte_offset"]
    for key, number in table.items():
        taken = key in missing and number in tokens.values()
        if key.startswith("<") and (first <= number < first + _BYTES or taken):
            raise ConfigError(
                f"config.ids.tokens: the id {number} of {printable(key)} is taken. Give it another."
            )
    return table


def _kept(path: str, files: Files) -> dict[str, Table]:
    if not path or files.stat(absolute(path)) is None:
        return {name: {} for name in _TABLES}
    content = _read(path, files)
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise ConfigError(
            f"{path} is no ids file of version {VERSION}. Upgrade input_pipeline if a later "
            "release wrote it, or set config.ids.file to another path."
        )
    return {name: _checked(content.get(name), f"{path}: {name}") for name in _TABLES}


def _supplied(value: str | Table, name: str, files: Files) -> Table:
    if not (value and isinstance(value, str)):
        return _checked(value or {}, f"config.ids.{name}")
    content = _read(value, files)
    if isinstance(content, dict) and isinstance(content.get(name), dict):  # A whole ids file.
        content = content[name]
    if content in ({}, []):
        raise ConfigError(f"{value} is empty. List the {name} in it, or unset config.ids.{name}.")
    if isinstance(content, list):
        ((commonest, count),) = collections.Counter(map(str, content)).most_common(1)
        if count > 1:
            raise ConfigError(f"{value} lists {commonest!r:.40} twice. Give each name one place.")
        content = {str(key): i for i, key in enumerate(content)}
    return _checked(content, value)


def _read(path: str, files: Files) -> Any:
    with files.open(absolute(path)) as file:
        return text.json_value(file, path)


def _checked(table: Any, where: str) -> Table:
    if not isinstance(table, dict):
        raise ConfigError(f"{where} holds {table!r:.40}. It must map names to ids.")
    for key, number in table.items():
        if type(number) not in (int, float) or not 0 <= number <= _MAX_ID or number % 1:
            raise ConfigError(
                f"{where} gives {key!r:.40} the id {number!r:.40}. "
                f"Ids are whole numbers from 0 to {_MAX_ID:,}."
            )
    return {key: int(number) for key, number in table.items()}
