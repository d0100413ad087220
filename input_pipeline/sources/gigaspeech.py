"""GigaSpeech: long recordings, and one JSON file with their segments."""

import re

_MARKS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_MARK = re.compile(rf" ?<({'|'.join(_MARKS)})>")
_NO_SPEECH = re.compile(r"(\s*<(SIL|MUSIC|NOISE|OTHER)>)+\s*")


def punctuated(text: str) -> str:
    """Turns tokens such as `<COMMA>` into punctuation, joined to the word before."""
    return _MARK.sub(lambda match: _MARKS[match[1]], text)


def is_speech(text: str) -> bool:
    """Whether a segment is more than a tag such as `<MUSIC>`."""
    return _NO_SPEECH.fullmatch(text) is None
