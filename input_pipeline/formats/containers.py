"""What formats that hold other files or records have in common."""

from collections.abc import Callable
from typing import TypeAlias

Read: TypeAlias = Callable[[int, int], bytes]
"""Returns bytes [start, stop) of one file; fewer only where the file ends first."""


def escapes(path: str) -> bool:
    """Whether joining `path` to a folder might name anything but a file inside that folder."""
    if not path or path[0] in "/\\" or "\0" in path:
        return True
    return ".." in path and ".." in path.replace("\\", "/").split("/")
