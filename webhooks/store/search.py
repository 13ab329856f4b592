"""Finding stored events, in order and in constant memory."""

import heapq
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..events import key_prefix
from ..records import Record, Selection, State
from ..text import wildcard
from . import rows
from .columns import escape
from .database import Database
from .link import Link
from .tables import events

PAGE = 500


class Position(NamedTuple):
    """An event's place in the order of arrival."""

    received_at: datetime
    seq: int


def find(database: Database, selection: Selection, *, newest_first: bool) -> Iterator[Record]:
    """Every selected event, without its content. No connection is held between pages."""
    after = None
    while True:
        with database.connect() as link:
            records, after = page(link, selection, PAGE, newest_first=newest_first, after=after)
        yield from records
        if after is None:
            return


def page(
    link: Link,
    selection: Selection,
    size: int,
    *,
    newest_first: bool,
    after: Position | None = None,
) -> tuple[list[Record], Position | None]:
    """Up to ``size`` events, and where the next page starts if there is one."""
    order = [events.c.received_at, events.c.seq]
    query = sa.select(*rows.SUMMARY).where(*_conditions(selection)).limit(size + 1)
    if after and newest_first:
        query = query.where(order[0] <= after[0], (order[0] < after[0]) | (order[1] < after[1]))
    elif after:
        query = query.where(order[0] >= after[0], (order[0] > after[0]) | (order[1] > after[1]))
    query = query.order_by(*(column.desc() if newest_first else column for column in order))
    runs = [link.read(query.where(*strand)) for strand in _strands(selection)]
    found = list(islice(heapq.merge(*runs, key=_position, reverse=newest_first), size + 1))
    records = [rows.to_record(link, row) for row in found[:size]]
    more = len(found) > size
    return _exactly(selection, records), _position(found[size - 1]) if more else None


def _position(row: sa.Row[Any]) -> Position:
    return Position(row.received_at, row.seq)


def _strands(selection: Selection) -> list[list[sa.ColumnElement[bool]]]:
    """Parts of a selection that an index can each give in order, without sorting."""
    source, state = events.c.source, events.c.state
    states = [state == each.value for each in selection.states] or [state != State.CONFLICT.value]
    if selection.ids or selection.keys:
        # Hidden from the planner, which might otherwise prefer an index on them to the unique one.
        return [[source.concat("").in_(selection.sources), sa.or_(*states)]]
    return [[source == name, each] for name in selection.sources for each in states]


def _conditions(selection: Selection) -> Iterator[sa.ColumnElement[bool]]:
    if selection.keys:
        yield events.c.event_key.in_(selection.keys)
    if selection.ids:
        prefixes = map(key_prefix, selection.ids)
        key = events.c.event_key
        yield sa.or_(*(key.between(it.ljust(64, "0"), it.ljust(64, "f")) for it in prefixes))
    if selection.tenant is not None:
        yield events.c.tenant == selection.tenant
    if selection.types:
        yield sa.or_(*map(_type_like, selection.types))
    if selection.since:
        yield events.c.received_at >= selection.since
    if selection.until:
        yield events.c.received_at <= selection.until


def _type_like(pattern: str) -> sa.ColumnElement[bool]:
    if "*" not in pattern:
        return events.c.type == pattern
    like = re.sub("[%_!]", r"!\g<0>", escape(pattern)).replace("*", "%")
    return sa.type_coerce(events.c.type, sa.String).like(like, escape="!")


def _exactly(selection: Selection, records: list[Record]) -> list[Record]:
    """SQL only narrows: SQLite's LIKE ignores case, and MySQL's = ignores trailing spaces."""
    patterns = [wildcard(each) for each in selection.types]
    return [
        record
        for record in records
        if (not selection.ids or record.id in selection.ids)
        and selection.tenant in (None, record.tenant)
        and (not patterns or any(pattern.match(record.type) for pattern in patterns))
    ]
