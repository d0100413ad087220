"""Lines and JSON from text files as people save them: any line ending, BOMs, UTF-16, gzip."""

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import orjson

from input_pipeline.errors import DataError

MAX_LINE_CHARACTERS = 16 << 20

MAX_JSON_CHARACTERS = 256 << 20
"""For a file that is parsed whole, which with gzip may be a thousand times its size."""

MAX_JSON_DEPTH = 200
"""Parsers reach about 1,000, but printing or pickling such a value overflows the stack."""


def lines(file: BinaryIO, name: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number and without its ending.

    Only CR and LF end a line: U+2028 and its like are text.
    """
    number = 0
    try:
        with _decoded(file) as text:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise DataError(
                        f"{name}:{number}: the line is over {MAX_LINE_CHARACTERS:,} characters "
                        "long. Is this the right file, with one record a line?"
                    )
                if not line.isascii():
                    line.encode()  # Fails on the stand-ins for bytes that were not UTF-8.
                    line = line.removeprefix("\ufeff")  # Joined files have a BOM for each.
                if line.strip(" \t\n\x1a"):
                    yield number, line.removesuffix("\n")
    except UnicodeError:
        raise DataError(
            f"{name}:{max(number, 1)}: the text is not UTF-8. Save the file as UTF-8, or convert "
            "it, as in: iconv -f cp1252 -t utf-8"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{name}:{number + 1}: {error}. Was the file copied in full?") from None


def json_lines(file: BinaryIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the object on each line, with the line's number."""
    for number, line in lines(file, name):
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError:
            value = _parse(line, name, number)
        else:
            require_shallow(value, line, name, number)
        if type(value) is not dict:
            raise DataError(f"{name}:{number}: expected a JSON object, found {line[:40]!r}.")
        yield number, value


def json_value(file: BinaryIO, name: str) -> Any:
    """Returns the one JSON value in a file."""
    with opened(file, name) as text:
        content = text.read(MAX_JSON_CHARACTERS + 1)
    if len(content) > MAX_JSON_CHARACTERS:
        raise DataError(
            f"{name} is over {MAX_JSON_CHARACTERS:,} characters long. Is this the right file?"
        )
    return _parse(content, name, 1)


@contextlib.contextmanager
def opened(file: BinaryIO, name: str) -> Iterator[io.TextIOWrapper]:
    """Lends the text of a file. Bytes that are not UTF-8 become lone surrogates."""
    try:
        with _decoded(file) as text:
            yield text
    except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{name}: {error}. Was the file copied in full?") from None


def _parse(text: str, name: str, first_line: int) -> Any:
    # Unlike orjson, this reads the NaN and Infinity that Python's own json module writes.
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name}:{first_line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Mend or remove the line. Was the file written in full?"
        ) from None
    except (RecursionError, ValueError):
        raise DataError(f"{name}:{first_line}: the JSON is too deep or too large.") from None
    require_shallow(value, text, name, first_line)
    if "\\ud" in text or "\\uD" in text or not text.isascii():
        require_unicode(value, name, first_line)
    return value


def require_shallow(value: Any, text: str, name: str, line: int) -> None:
    """Raises DataError if the JSON value that was parsed from `text` is nested too deeply."""
    if len(text) <= 2 * MAX_JSON_DEPTH or text.count("[") + text.count("{") <= MAX_JSON_DEPTH:
        return
    level: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        inside = (own.values() if isinstance(own, dict) else own for own in level)
        if not (level := [own for items in inside for own in items if type(own) in (dict, list)]):
            return
    raise DataError(f"{name}:{line}: the JSON is too deep: over {MAX_JSON_DEPTH} levels.")


def require_unicode(value: Any, name: str, line: int) -> None:
    """Raises DataError if a parsed JSON value holds a lone surrogate."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        raise DataError(
            f"{name}:{line}: the text is not UTF-8, or a \\u escape holds half a character. "
            "Save the file as UTF-8, or mend the line."
        ) from None


def _decoded(file: BinaryIO) -> io.TextIOWrapper:
    head = _head(file)
    if head.startswith(b"\x1f\x8b"):
        file = cast(BinaryIO, gzip.GzipFile(fileobj=file))
        head = _head(file)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16")
    return io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape")


def _head(file: BinaryIO) -> bytes:
    head = file.read(2)
    file.seek(0)
    return head
