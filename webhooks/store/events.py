"""Storing events and what becomes of them: the statements of a delivery, built once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import sqlalchemy as sa

from ..errors import InProgress
from ..model.records import Content, Failure, Glance, Record, State
from . import rows
from .connection import Link
from .database import Database
from .tables import events, failures, pieces

_KEYS_A_STATEMENT = 500
_WHOLE_ROWS_A_STATEMENT = 20
_BYTES_A_STATEMENT = 2 * rows.PIECE_BYTES

_THIS = events.c.event_key == sa.bindparam("key")
_THESE = events.c.event_key.in_(sa.bindparam("keys", expanding=True))
_UNCHANGED = sa.and_(_THIS, events.c.version == sa.bindparam("expected"))
_GLANCE = sa.select(events.c.state, events.c.digest).where(_THIS)
_GLANCES = sa.select(events.c.event_key, events.c.state, events.c.digest).where(_THESE)
_LOAD = sa.select(events).where(_THIS)
_LOAD_MANY = sa.select(events).where(_THESE)
_CLAIM = sa.select(events.c.version).where(_UNCHANGED).with_for_update(skip_locked=True)
_SAVE = sa.update(events).where(_UNCHANGED)
_FAILURES = (
    sa.select(*(failures.c[name] for name in Failure._fields))
    .where(failures.c.event_key == sa.bindparam("key"))
    .order_by(failures.c.failed_at)
)
_ADD_FAILURE = sa.insert(failures)
_CLEAR_FAILURE = sa.delete(failures).where(
    failures.c.event_key == sa.bindparam("key"), failures.c.handler == sa.bindparam("name")
)


class Superseded(InProgress):
    """Someone else holds the event, or has changed it since it was read."""


def glance(link: Link, key: str) -> Glance | None:
    found = link.run_prepared(_GLANCE, {"key": key}).rows
    return Glance(State(found[0][0]), found[0][1]) if found else None


def glances(link: Link, keys: Sequence[str]) -> dict[str, Glance]:
    return {
        key: Glance(State(state), digest)
        for start in range(0, len(keys), _KEYS_A_STATEMENT)
        for key, state, digest in link.read(
            _GLANCES, {"keys": keys[start : start + _KEYS_A_STATEMENT]}
        )
    }


def load(link: Link, key: str) -> Record | None:
    found = link.read(_LOAD, {"key": key})
    return rows.to_record(found[0], rows.unpack(rows.all_pieces(link, found[0]))) if found else None


def with_content(database: Database, listed: Iterable[Record]) -> Iterator[Record]:
    """The records read again, whole, a few at a time."""
    remaining = iter(listed)
    while keys := [record.key for record in islice(remaining, _WHOLE_ROWS_A_STATEMENT)]:
        with database.reading() as link:
            found = {row.event_key: row for row in link.read(_LOAD_MANY, {"keys": keys})}
            packed = {key: rows.all_pieces(link, row) for key, row in found.items()}
        # Inflated one by one, since each may be many megabytes.
        for key in filter(found.__contains__, keys):
            yield rows.to_record(found[key], rows.unpack(packed[key]))


def add(link: Link, record: Record, *, durable: bool = True) -> bool:
    """Store and commit one event, unless its key is taken."""
    packed = rows.pack(record.content) if record.content else []
    if len(packed) == 1:
        row = rows.to_row(record, packed[0])
        return link.add_and_commit(events, row, durable=durable)
    with link.transaction(durable=durable):
        return _add(link, record, packed)


def add_all(link: Link, records: Sequence[Record]) -> None:
    """Store, in one commit, those of ``records`` whose keys are free."""
    waiting: list[dict[str, Any]] = []
    size = 0
    with link.transaction():
        # In one order everywhere, or overlapping batches would deadlock.
        for record in sorted(records, key=lambda each: each.key):
            packed = rows.pack(record.content) if record.content else []
            if waiting and (len(packed) > 1 or size > _BYTES_A_STATEMENT):
                link.add_all_new(events, waiting)
                waiting, size = [], 0
            if len(packed) > 1:
                _add(link, record, packed)
            else:
                waiting.append(rows.to_row(record, packed[0] if packed else None))
                size += sum(map(len, packed))
        if waiting:
            link.add_all_new(events, waiting)


def _add(link: Link, record: Record, packed: list[bytes]) -> bool:
    row = rows.to_row(record, packed[0] if packed else None)
    added = link.add_new(events, row)
    if added:
        _add_later_pieces(link, record.key, packed)
    return added


def _add_later_pieces(link: Link, key: str, packed: list[bytes]) -> None:
    for position, piece in enumerate(packed[1:], start=1):
        link.write(sa.insert(pieces), {"event_key": key, "position": position, "content": piece})


def claim(link: Link, record: Record) -> None:
    """Begin a transaction with this, under ``link.lock``, to be sure of holding the event."""
    if not link.dialect.locks_end_with_commit:
        return
    if link.reads_conflict:
        # The first lock is there to be refused at once. The row's own would wait.
        held = link.dialect.try_lock(link.connection, record.key) and _update_without_reading(
            link, record, record.version, {"version": record.version}
        )
    else:
        held = bool(link.run_prepared(_CLAIM, {"key": record.key, "expected": record.version}).rows)
    if not held:
        raise Superseded("Someone else is working on this event right now.")


def _update_without_reading(
    link: Link, record: Record, expected: int, changes: dict[str, Any]
) -> bool:
    # This row is inserted only if the event has been pruned, and is then rolled back.
    row = {**rows.to_row(record, None), "version": -1}
    found = link.dialect.update_without_reading(
        link.connection, events.c.event_key, row, changes, events.c.version == expected
    )
    return found is not None and found.version != -1


@contextmanager
def changing(link: Link, record: Record, *, durable: bool = True) -> Iterator[None]:
    """A transaction that holds the event. Use it under ``link.lock``."""
    with link.transaction(durable=durable):
        claim(link, record)
        yield


def save(link: Link, record: Record, spare: Content | None = None) -> None:
    """Write ``record``'s progress over the version that it was read at, and no other.

    In a handler's transaction this is what makes the effect unique: of two runs that began from
    one version, only one can commit, even if a lock has failed.

    ``spare`` content is stored if the event's own has been pruned.
    """
    expected = record.version
    record.version += 1
    values = rows.progress(record)
    packed = []
    if spare and record.pruned:
        record.content, record.pruned, packed = spare, False, rows.pack(spare)
        values["content"] = packed[0]
    if link.reads_conflict:
        saved = _update_without_reading(link, record, expected, values)
    else:
        values |= {"key": record.key, "expected": expected}
        saved = link.run_prepared(_SAVE, values).rowcount > 0
    if not saved:
        raise Superseded("Someone else has changed this event meanwhile.")
    _add_later_pieces(link, record.key, packed)


def failures_of(link: Link, key: str) -> list[Failure]:
    return [Failure(*row) for row in link.read(_FAILURES, {"key": key})]


def set_failure(link: Link, key: str, failure: Failure) -> None:
    # An UPDATE that finds no row would take a gap lock on MySQL, and two of those deadlock.
    row = {"event_key": key, **failure._asdict()}
    if not link.add_new(failures, row):
        clear_failure(link, key, failure.handler)
        link.write(_ADD_FAILURE, row)


def clear_failure(link: Link, key: str, handler: str) -> None:
    link.write(_CLEAR_FAILURE, {"key": key, "name": handler})
