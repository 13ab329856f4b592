"""The index of what events are about. It holds digests, never the references' text."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from ..model.events import digest
from . import bookmarks
from .connection import Connection
from .tables import events, references, unindexed

_KEYS: sa.BindParameter[list[str]] = sa.bindparam("keys", expanding=True)
_WITH_PAYLOAD = sa.select(
    events.c.event_key, events.c.source, events.c.received_at, events.c.seq
).where(events.c.event_key.in_(_KEYS), events.c.content.is_not(None))
_STORED = sa.select(references).where(references.c.event_key.in_(_KEYS))
_DEQUEUE = sa.delete(unindexed).where(unindexed.c.event_key.in_(_KEYS))


class Found(NamedTuple):
    """One event's references. With a ``problem``, there may be more."""

    texts: Collection[str]
    problem: str | None = None


class Missing(NamedTuple):
    """Events that a search may miss, because their references could not be worked out."""

    source: str
    problem: str
    number: int


def digest_of(text: str) -> str:
    return digest("reference", text)


def add(connection: Connection, found: dict[str, Found]) -> None:
    """Under ``bookmarks.lock``. An event that has lost its payload meanwhile gets nothing."""
    keys = {"keys": list(found)}
    places = connection.read(_WITH_PAYLOAD, keys)
    wanted = {
        (digest_of(text), place.received_at, place.seq, place.event_key)
        for place in places
        for text in found[place.event_key].texts
    }
    if new := sorted(wanted - set(map(tuple, connection.read(_STORED, keys)))):
        names = references.c.keys()
        connection.write(sa.insert(references), [dict(zip(names, it, strict=True)) for it in new])
    connection.write(_DEQUEUE, keys)
    for place in places:
        if problem := found[place.event_key].problem:
            queue(connection, place.source, place.event_key, problem)


def queue(connection: Connection, source: str, key: str, problem: str | None = None) -> None:
    """Have an event read again, though the bookmark has passed it."""
    connection.add_new(unindexed, {"event_key": key, "source": source, "problem": problem})


def queued(
    connection: Connection, sources: Sequence[str], after: str, most: int, *, failed_too: bool
) -> list[str]:
    key = unindexed.c.event_key
    query = sa.select(key).where(unindexed.c.source.in_(sources), key > after)
    if not failed_too:
        query = query.where(unindexed.c.problem.is_(None))
    return [row.event_key for row in connection.read(query.order_by(key).limit(most))]


def missing(connection: Connection, sources: Sequence[str], cap: int | None) -> list[Missing]:
    source, problem = unindexed.c.source, unindexed.c.problem
    failed = sa.select(source, problem).where(source.in_(sources), problem.is_not(None))
    some = failed.limit(cap).subquery()
    found = connection.read(sa.select(*some.c, sa.func.count()).group_by(*some.c))
    return sorted(map(Missing._make, found))


def forget(connection: Connection, keys: Iterable[str]) -> None:
    """Remove these events' references, in the transaction that removes their payloads or rows.

    They are not indexed again: :func:`add` takes the same lock, and then looks for the payload.
    Call it after the transaction's writes to events, so that all take their locks in one order.
    """
    if listed := list(keys):
        bookmarks.lock(connection)
        these = sa.delete(references).where(references.c.event_key.in_(_KEYS))
        for statement in (these, _DEQUEUE):
            connection.write(statement, {"keys": listed})
        bookmarks.drop_anchors(connection, set(listed))
