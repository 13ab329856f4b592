"""Reading event IDs from a file: one a line, or a column of a CSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from ..model.text import shorten
from ..receiving.arrivals import MAX_ID_LENGTH

_DELIMITERS = ",;\t"
_LINES_ABOVE_A_HEADER = 20
_LONGEST_CELL = 64 * 1024 * 1024  # another column may hold whole payloads
_HEADER = re.compile(r"(\w*(event|webhook|delivery|message)[_ -]?|\w+_)?(id|uuid|guid)s?", re.I)
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")
_USE_COLUMN = "For a CSV or a file with a header row, pass --column NAME."


class BadLine(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"Line {line}: {problem}")


def ids_in(lines: Iterable[str], column: str | None) -> Iterator[tuple[int, str]]:
    """Each ID with the number of its line. Raises :class:`BadLine`."""
    csv.field_size_limit(_LONGEST_CELL)
    found = _one_a_line(lines) if column is None else _in_column(iter(lines), column.strip())
    for line, event_id in found:
        if not event_id.isprintable():
            raise BadLine(line, f"{quoted(event_id)} holds a line break or a hidden character.")
        if len(event_id) > MAX_ID_LENGTH:
            raise BadLine(line, f"an ID has at most {MAX_ID_LENGTH:,} characters.")
        if _ROUNDED_NUMBER.fullmatch(event_id):
            raise BadLine(
                line, f"a spreadsheet has rounded an ID to {event_id}. Export it as text."
            )
        yield line, event_id


def quoted(text: str) -> str:
    return repr(shorten(text, 80))


def _one_a_line(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for position, (line, cells) in enumerate(_rows(lines, ",")):
        text = ",".join(cells).rstrip(",;\t")
        if not text:
            continue
        if position == 0 and _HEADER.fullmatch(text):
            raise BadLine(line, f"{quoted(text)} looks like a header. Pass --column {text!r}.")
        if re.search(r'[\s,;"]', text):
            raise BadLine(line, f"{quoted(text)} is not a single ID. {_USE_COLUMN}")
        yield line, text


def _in_column(lines: Iterator[str], column: str) -> Iterator[tuple[int, str]]:
    top = list(islice(lines, _LINES_ABOVE_A_HEADER + 1))
    if not any(map(str.strip, top)) and len(top) <= _LINES_ABOVE_A_HEADER:
        return
    start, delimiter = _find_header(top, column)
    rows = _rows(chain(top[start:], lines), delimiter, skipped=start)
    line, header = next(rows)
    names = [name.casefold() for name in header]
    if names.count(column.casefold()) != 1:
        raise BadLine(line, f"the header must name the column {column!r} exactly once.")
    index = names.index(column.casefold())
    width = max(position for position, name in enumerate(header, start=1) if name)
    for line, cells in rows:
        if cells == header:  # several exports have been joined
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise BadLine(line, f"the header has {width} columns, and this row has {len(cells)}.")
        if not cells[index]:
            raise BadLine(line, f"the column {column!r} is empty.")
        yield line, cells[index]


def _find_header(top: list[str], column: str) -> tuple[int, str]:
    """The index of the first line that names ``column``, and the delimiter with which it does."""
    for index, text in enumerate(it[:_LONGEST_CELL] for it in top):
        for delimiter in sorted(_DELIMITERS, key=text.count, reverse=True):
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            if column.casefold() in (cell.strip().casefold() for cell in cells):
                return index, delimiter
    line, first = next(((n, it) for n, it in enumerate(top, start=1) if it.strip()), (1, ""))
    raise BadLine(line, f"there is no column {column!r} in {quoted(first.strip())}.")


def _rows(
    lines: Iterable[str], delimiter: str, skipped: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their cells trimmed and the line on which each begins."""
    trimmed = (text.rstrip(" \n") + "\n" for text in lines)
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"a quote is misplaced or never closed ({error}).") from None
