"""CSV and TSV with a header, whether a CSV writer made them or a script that joined strings.

Transcripts open with quotes and hold odd numbers of them, so a strict CSV reader would silently
merge the rows of the second kind, and one that ignores quotes would cut those of the first.
"""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from input_pipeline.errors import DataError
from input_pipeline.formats import text

_DELIMITERS = "\t,;|"
_LINES_BEFORE_HEADER = 20
_LINES_IN_RECORD = 1000
_NAMES_A_FILE = re.compile(
    r'(^|[\t,;|])[^\S\t]*+"?(https?://|[^\t,;|"]*\w\.\w{2,11}"?[^\S\t]*+([\t,;|]|$))'
)


def records(
    file: BinaryIO, name: str, is_header: Callable[[list[str]], bool]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row by column name, with the number of the line on which it begins.

    Args:
        file: Has tabs, commas, semicolons or pipe signs between its fields.
        name: The file's, for messages.
        is_header: Finds the header below any titles. If no line passes, the first is the header.
    """
    lines = text.lines(file, name)
    head = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    if not head:
        return
    at, delimiter = _find_header([line for _, line in head], is_header)
    number, header = head[at]
    names = _names(header, delimiter)
    folded = collections.Counter(own.lower() for own in names if own)
    if twice := next((own for own, count in folded.items() if count > 1), None):
        raise DataError(f"{name}:{number}: two columns are named {twice!r:.40}. Rename one.")
    rows = _Rows(itertools.chain(head[at + 1 :], lines), header, delimiter)
    needed = max((index + 1 for index, own in enumerate(names) if own), default=0)
    widest = 0
    for number, fields in rows:
        if not any(map(str.strip, fields)) or fields == names:  # Joined files repeat the header.
            continue
        # Every row may end in a spare delimiter, but in one row alone it has shifted the fields.
        widest = widest or max(len(fields), len(names))
        if not needed <= len(fields) <= widest or any(fields[len(names) :]):
            remedy = "Was the file written in full?"
            if len(fields) > needed:
                remedy = f"Put a text that holds {delimiter!r} in double quotes."
            raise DataError(
                f"{name}:{number}: expected the header's {needed} fields, found {len(fields)} in "
                f"{delimiter.join(fields)!r:.80}. {remedy}"
            )
        yield number, dict(zip(names, fields, strict=False))


def _names(line: str, delimiter: str) -> list[str]:
    return [name.strip().strip('"').strip() for name in line.split(delimiter)]


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    delimiters = [max(_DELIMITERS, key=line.count) for line in lines]
    found = (at for at, line in enumerate(lines) if is_header(_names(line, delimiters[at])))
    at = next(found, 0)
    return at, delimiters[at]


class _Rows:
    def __init__(self, lines: Iterator[tuple[int, str]], header: str, delimiter: str) -> None:
        self._lines, self._delimiter = lines, delimiter
        self._ahead: list[tuple[int, str]] = []
        self._width = header.count(delimiter) + 1
        self._padded = header.count(f"{delimiter} ") == self._width - 1 > 0
        self._is_csv = delimiter in ",;" or header.startswith('"')

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while item := self._next():
            number, line = item
            fields = line.split(self._delimiter)
            if self._padded:
                fields = [field.removeprefix(" ") for field in fields]
            if '"' in line:
                fields = self._unquoted(number, line, fields)
            yield number, fields

    def _next(self) -> tuple[int, str] | None:
        return self._ahead.pop() if self._ahead else next(self._lines, None)

    def _unquoted(self, number: int, line: str, plain: list[str]) -> list[str]:
        """Reads a line as CSV if it can be nothing else, and otherwise leaves its quotes in."""
        whole = len(plain) == self._width
        parsed = self._parsed(line)
        if parsed is None and line.count('"') % 2:
            return self._continued(number, line, whole) or plain
        if parsed and (self._is_csv or not whole):
            return parsed
        if not parsed or len(parsed) != len(plain):
            return plain
        # A TSV writer quotes only a field that needs it, so `"Hello"` there is a quotation.
        return [new if '""' in old[1:-1] else old for new, old in zip(parsed, plain, strict=True)]

    def _continued(self, number: int, line: str, whole: bool) -> list[str] | None:
        """Returns the fields of a record whose quoted text spans lines, if this is one."""
        taken: list[tuple[int, str]] = []
        while len(taken) < _LINES_IN_RECORD and (item := self._next()):
            taken.append(item)
            more = item[1]
            is_row = more.count(self._delimiter) + 1 >= self._width and _NAMES_A_FILE.search(more)
            if whole and is_row:
                break
            line, number = line + "\n" * (item[0] - number) + more, item[0]
            if more.count('"') % 2:
                parsed = self._parsed(line)
                if parsed and len(parsed) == self._width:
                    return parsed
                break
        self._ahead += reversed(taken)
        return None

    def _parsed(self, line: str) -> list[str] | None:
        # The module's one limit for the process, 128 Ki, is less than a long recording's text.
        if len(line) > csv.field_size_limit():
            csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE_CHARACTERS))
        reader = csv.reader(
            [line], delimiter=self._delimiter, strict=True, skipinitialspace=self._padded
        )
        try:
            return next(reader)
        except csv.Error:
            return None


def unquoted(fields: list[str]) -> list[str]:
    """Undoes what a CSV writer has unmistakably done to an id and its texts.

    Corpora's transcripts are not CSV: many texts open with a quote, hold an odd number of them, or
    are one quotation.
    """
    matches = [re.fullmatch(r'"((?:[^"]++|"")*+)"', field) for field in fields]
    return [
        match[1].replace('""', '"') if match and (matches[0] or '""' in match[1]) else field
        for match, field in zip(matches, fields, strict=True)
    ]
