"""HTML in which every string is text unless `tag` made it, and the frame of a page."""

import base64
import html
import importlib.resources
from collections.abc import Iterable, Sequence

from input_pipeline.errors import printable

MAX_TEXT = 2000
"""The characters of one string that a page shows."""

_VOID = {"br", "img", "meta"}
# Escaping is the defence. This is a second one, and it keeps the page from loading anything.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"


class Html(str):
    """Markup that is safe to put in a page as it is."""


def join(children: Iterable[object]) -> Html:
    """Concatenates markup, text, and lists of these. None is left out."""
    return Html("".join(_markup(child) for child in children if child is not None))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """Returns an element. `class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in _VOID else f"{join(children)}</{name}>"))


def data_url(media_type: str, data: bytes) -> Html:
    """Returns a URL that holds a whole file."""
    return Html(f"data:{media_type};base64,{base64.b64encode(data).decode()}")


def note(text: str) -> Html:
    """Returns a line of small print."""
    return tag("p", text, class_="note")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> Html:
    """Returns a table whose first `left` columns are aligned to the left."""

    def line(kind: str, cells: Sequence[object]) -> Html:
        classes = [None] * left + ["number"] * len(cells)
        return tag("tr", [tag(kind, a, class_=b) for a, b in zip(cells, classes, strict=False)])

    body = tag("table", line("th", header), [line("td", cells) for cells in rows])
    return tag("div", body, class_="panel scrolls")


def page(title: str, figures: Sequence[tuple[str, str]], *body: object) -> str:
    """Returns a whole document, which opens with `figures`: values and what each one is."""
    style = importlib.resources.files(__package__).joinpath("style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(style)),
    )
    tiles = [tag("div", tag("b", value), label, class_="panel") for value, label in figures]
    content = tag("body", tag("h1", title), tag("div", tiles, class_="figures"), *body)
    return f"<!DOCTYPE html>\n{tag('html', head, content, lang='en')}\n"


def _markup(child: object) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, list):
        return join(child)
    text = str(child)
    more = f"… and {len(text) - MAX_TEXT:,} more characters" if len(text) > MAX_TEXT else ""
    return html.escape(printable(text[:MAX_TEXT])) + more


def _attribute(value: object) -> str:
    if isinstance(value, Html):
        return value
    return f"{value:.5g}" if isinstance(value, float) else html.escape(printable(value))
