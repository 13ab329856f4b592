"""Reading JSON documents from a file, however they are laid out, one at a time."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from ..model.exact_json import decoder

_GAP = re.compile(r"[ \t\r\n,\ufeff]*")


class Document(NamedTuple):
    line: int
    value: Any


class Broken(NamedTuple):
    line: int
    reason: str


def documents(lines: Iterable[str]) -> Iterator[Document | Broken]:
    """JSON Lines, indented objects and the elements of arrays. A broken one spoils no other."""
    source = _Lines(lines)
    arrays: list[int] = []
    while source.advance():
        while source.skip_gap():
            if source.text[source.column] == "[":
                arrays.append(source.number)
                source.column += 1
            elif source.text[source.column] == "]" and arrays:
                arrays.pop()
                source.column += 1
            else:
                yield _next_document(source)
    if arrays:
        yield Broken(arrays[0], "this array is never closed; is the file cut short?")


class _Lines:
    """A position in a stream of lines, with as many read ahead as one document needs."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._unread, self._ahead = iter(lines), deque[str]()
        self.text, self.number, self.column = "", 0, 0

    def advance(self) -> bool:
        self.text = self._ahead.popleft() if self._ahead else next(self._unread, "")
        self.number, self.column = self.number + 1, 0
        return bool(self.text)

    def skip_gap(self) -> bool:
        """Whether anything is left on this line."""
        gap = _GAP.match(self.text, self.column)
        self.column = gap.end() if gap else self.column
        return self.column < len(self.text)

    def peek(self, count: int) -> list[str]:
        while len(self._ahead) < count and (line := next(self._unread, "")):
            self._ahead.append(line)
        return list(islice(self._ahead, count))


def _next_document(source: _Lines) -> Document | Broken:
    first, start, following = source.number, source.column, 0
    while True:
        ahead = source.peek(following)
        text = "".join([source.text, *ahead])
        try:
            value, end = decoder.raw_decode(text, start)
            break
        except json.JSONDecodeError as error:
            if len(ahead) == following and not text[error.pos :].strip():
                following = 2 * following or 16
                continue
            problem, at = f"{error.msg} at column {error.colno}", first + error.lineno - 1
        except (ValueError, RecursionError) as error:
            problem, at = str(error), first
        return _skip_broken(source, problem, at)
    last_line_start = text.rfind("\n", start, end) + 1
    for _ in range(text.count("\n", start, end)):
        source.advance()
    source.column = end - last_line_start
    return Document(first, value)


def _skip_broken(source: _Lines, problem: str, at: int) -> Broken:
    first, opening = source.number, source.text[source.column :]
    if at == first or opening.strip() == "{":
        broken = Broken(at, f"it is not valid JSON: {problem}")
    else:
        broken = Broken(first, "it is not valid JSON: it ends too soon")
    source.column = len(source.text)
    if opening.strip() == "{":
        # An indented document runs to the brace that lines up with its first line.
        margin = _indent(source.text)
        while (ahead := source.peek(1)) and (not ahead[0].strip() or _indent(ahead[0]) > margin):
            source.advance()
        source.column = len(source.text)
        if ahead and ahead[0].lstrip().startswith("}"):
            source.advance()
            source.column = source.text.index("}") + 1
    return broken


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
