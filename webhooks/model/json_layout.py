"""Indenting stored JSON a line at a time, so that a reader who stops early pays for no more."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_TOKEN = re.compile(
    r'(?P<string>"[^"\\]*+(?:\\.[^"\\]*+)*+")(?P<name>\s*+:)?'
    r"|(?P<empty>\[\s*+\]|\{\s*+\})|(?P<open>[\[{])|(?P<close>[\]}])|(?P<comma>,)"
    r"|(?P<literal>[\w.+-]++)"
)


class Token(NamedTuple):
    #: ``name``, ``string`` or ``literal``; empty for spaces and punctuation.
    kind: str
    text: str


def indented(document: str) -> Iterator[list[Token]]:
    """The lines of valid JSON. Numbers keep their spelling, and letters are not escaped."""
    line: list[Token] = []
    depth = 0
    for match in _TOKEN.finditer(document):
        kind = match.lastgroup
        if kind == "close":
            yield line
            depth -= 1
            line = [Token("", "  " * depth)]
        if kind in ("string", "name"):
            line.append(Token(kind, json.dumps(json.loads(match["string"]), ensure_ascii=False)))
        else:
            line.append(Token("literal" if kind == "literal" else "", match[0]))
        if kind == "name":
            line.append(Token("", ": "))
        elif kind in ("open", "comma"):
            yield line
            depth += kind == "open"
            line = [Token("", "  " * depth)]
    yield line
