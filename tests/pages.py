"""Reads the pages that commands write, with the standard library's HTML parser."""

import base64
import dataclasses
import html.parser
import io

import numpy as np
from PIL import Image

from tests.commands import output_of


@dataclasses.dataclass
class Element:
    tag: str
    attributes: dict
    children: list = dataclasses.field(default_factory=list)

    @property
    def text(self):
        return "".join(c if isinstance(c, str) else c.text for c in self.children)

    def find(self, tag=None, kind=None):
        """Returns the elements below this one that have a tag, a class, or both."""
        found = []
        for child in (c for c in self.children if isinstance(c, Element)):
            classes = [None, *child.attributes.get("class", "").split()]
            found += [child] * (tag in (None, child.tag) and kind in classes) + child.find(
                tag, kind
            )
        return found

    def facts(self):
        """Returns the terms of a card and what it says of each."""
        return {a.text: b.text for a, b in zip(self.find("dt"), self.find("dd"), strict=True)}

    def rows(self):
        return [[cell.text for cell in row.children] for row in self.find("tr")]

    def file(self):
        """Returns the file that this element holds in its URL."""
        url = self.attributes.get("src") or self.attributes["href"]
        return io.BytesIO(base64.b64decode(url.partition(",")[2]))

    def pixels(self):
        return np.asarray(Image.open(self.file()))


class _Parser(html.parser.HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        if tag not in ("meta", "img"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def page_of(folder, *words):
    """Runs a command with --out, checks that its page stands alone, and returns the page."""
    output_of(*words, f"--out={folder}/page.html")
    parser = _Parser()
    parser.feed((folder / "page.html").read_text(encoding="utf-8"))
    (page,) = parser.open
    for element in page.find():
        assert element.tag not in ("script", "link", "iframe", "a")
        for name, value in element.attributes.items():
            assert not name.startswith("on")
            assert name not in ("src", "href") or value.startswith("data:")
            assert name not in ("x", "y", "width", "height") or 0 <= float(value) + 4 < 1200
    return page
