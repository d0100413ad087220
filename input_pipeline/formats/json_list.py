"""The objects of a JSON list, one at a time, so that a file of gigabytes takes little memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, TextIO

from input_pipeline.errors import DataError
from input_pipeline.formats import text

_CHUNK_CHARACTERS = 1 << 18
_NOT_SPACE = re.compile(r"[^ \t\n\r\x1a]")
_MAYBE_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]|\\u[dD][89a-fA-F]")


def objects(file: BinaryIO, name: str, key: str = "") -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object of a list, with the number of the line on which it begins.

    Args:
        file: Holds the list, or an object with the list under `key`.
        name: The file's, for messages.
        key: "" if the file is the list itself.
    """
    with text.opened(file, name) as stream:
        reader = _Reader(stream, name)
        if key:
            reader.enter(key)
        reader.take("[")
        while reader.peek() != "]":
            line, value = reader.line(), reader.value()
            if type(value) is not dict:
                raise DataError(f"{name}:{line}: expected a JSON object, found {value!r:.40}.")
            yield line, value
            if reader.peek() != "]":
                reader.take(",")
        reader.take("]")
        if not key and reader.peek():
            raise reader.error("more text follows the list")


def begins_with(file: BinaryIO, name: str) -> str:
    """Returns the first character of a file that is not white space, or ""."""
    with text.opened(file, name) as stream:
        return _Reader(stream, name).peek()


class _Reader:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0
        self._suspect = False

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def error(self, cause: str) -> DataError:
        return DataError(
            f"{self._name}:{self.line()}: not valid JSON ({cause}). Mend it. "
            "Was the file written in full?"
        )

    def peek(self) -> str:
        """Goes to the next character that is not white space, and returns it; "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self.error(f"expected {character!r}, found {repr(found) if found else 'the end'}")
        self._at += 1

    def enter(self, key: str) -> None:
        """Goes into an object, up to the value of `key`."""
        self.take("{")
        while self.peek() != "}":
            found = self.value()
            self.take(":")
            if found == key:
                return
            self.value()
            if self.peek() != "}":
                self.take(",")
        raise DataError(f'{self._name} has no list "{key}". Is this the right file?')

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                self._at = error.pos
                raise self.error(error.msg) from None
            except (RecursionError, ValueError):
                raise self.error("it is too deep or too large") from None
            # A number may go on in the next chunk.
            if len(self._text) - end > 2 or not self._read_more():
                break
        text.require_shallow(value, self._text[self._at : end], self._name, self.line())
        if self._suspect:
            text.require_unicode(value, self._name, self.line())
        self._at = end
        return value

    def _read_more(self) -> bool:
        """Drops what has been read and adds more text, unless the value at hand is too long."""
        pending = len(self._text) - self._at
        if pending > text.MAX_LINE_CHARACTERS:
            return False
        if more := self._stream.read(max(pending, _CHUNK_CHARACTERS)):
            self.line()
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
            self._suspect = _MAYBE_HALF_CHARACTER.search(self._text) is not None
        return bool(more)
