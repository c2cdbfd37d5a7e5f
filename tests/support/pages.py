"""`report.html` as a browser would take it."""

from html.parser import HTMLParser
from typing import NamedTuple


class Element(NamedTuple):
    tag: str
    attributes: dict
    content: list

    @property
    def text(self):
        return " ".join(self._raw().split())

    def _raw(self):
        return "".join(x if isinstance(x, str) else f" {x._raw()} " for x in self.content)

    def all(self, *tags):
        """The elements inside this one that have one of these tags, or any."""
        found = []
        for child in (x for x in self.content if not isinstance(x, str)):
            found += [child] * (not tags or child.tag in tags) + child.all(*tags)
        return found


class Page(HTMLParser):
    """It fails on a tag that is not closed in order."""

    def __init__(self, content):
        super().__init__()
        self.root = Element("", {}, [])
        self._open = [self.root]
        self.feed(content.decode())
        assert self._open == [self.root]
        (body,) = self.root.all("body")
        self.text, self.all, self.size = body.text, self.root.all, len(content)

    def handle_starttag(self, tag, attributes):
        self._open[-1].content.append(element := Element(tag, dict(attributes), []))
        self._open += [element] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        self._open[-1].content.append(data)

    def of(self, tag):
        return [element.text for element in self.all(tag)]

    def rows(self, table=0):
        """The texts of a table's cells that have any."""
        rows = self.all("table")[table].all("tr")
        return [[x.text for x in row.all("th", "td") if x.text] for row in rows]
