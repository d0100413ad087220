"""Tells URLs from local paths, and keeps their secrets out of what is shown or stored."""

import re

BUCKETS = ("s3://", "gs://", "az://")
WEB = ("http://", "https://")
HUB = "hf://"

_URL = re.compile(r"https?://\S*[^\s\"'):,.]")


def is_remote(path: str) -> bool:
    """Returns whether `path` is a URL that this package reads."""
    return path.startswith((*BUCKETS, *WEB, HUB))


def is_web(path: str) -> bool:
    """Returns whether `path` is on a plain web server."""
    return path.startswith(WEB)


def without_query(path: str) -> str:
    """Cuts a web URL at its query. Anywhere else, a question mark is part of a name."""
    return path.partition("?")[0] if is_web(path) else path


def shown(text: str) -> str:
    """Returns a path, an id or a message without the queries and passwords of its web URLs."""
    if is_web(text):  # It may hold spaces.
        return without_secrets(text)
    return _URL.sub(lambda url: without_secrets(url[0]), text)


def without_secrets(text: str) -> str:
    """As `shown`, for a library's error, which may quote a query without its URL's start."""
    return re.sub(r"\?[^\s]*=[^\s]*", "", re.sub(r"(https?://)[^/\s]*@", r"\1", text))
