"""Reading all of an event's text, and taking it out of every table for good."""

from collections.abc import Sequence

import sqlalchemy as sa

from ..model.records import ERASED, Content, Record
from ..model.refusals import KeptRequest
from . import kept_refusals, references, replies, rows
from .connection import Connection
from .tables import events, failures, pieces
from .tables import kept_refusals as kept

_ROW = sa.select(events).where(events.c.event_key == sa.bindparam("key"))
_SUMMARY = sa.select(*rows.SUMMARY).where(events.c.event_key == sa.bindparam("key"))
_FAILURES = sa.select(failures).where(failures.c.event_key == sa.bindparam("key"))


def summary(connection: Connection, key: str) -> Record | None:
    """The record without its content, so that erasing needs no encryption key."""
    found = connection.read(_SUMMARY, {"key": key})
    return rows.to_record(found[0], keyring=connection.keyring) if found else None


def content_and_errors(connection: Connection, key: str) -> tuple[Content | None, list[str]]:
    """Raises :class:`Unreadable`, also where a listing would show the reason in place of a text."""
    keyring, found = connection.keyring, connection.read(_ROW, {"key": key})
    if not found:
        return None, []
    (row,) = found
    errors = [keyring.decrypt_text(row.defect, rows.defect_place(key))] if row.defect else []
    for each in connection.read(_FAILURES, {"key": key}) if row.attempts else ():
        failure = rows.to_failure(keyring, each)
        errors += [failure.error, failure.traceback]
    return rows.whole(keyring, row, rows.all_pieces(connection, row)).content, errors


def empty(connection: Connection, key: str, conflicts: Sequence[str]) -> None:
    """Call it in a transaction that holds the event and has raised its version."""
    this = events.c.event_key == key
    connection.write(sa.update(events).where(this).values(content=None, defect=ERASED))
    if conflicts:
        drop_conflicts(connection, conflicts)
    _drop_details(connection, [key])


def drop_conflicts(connection: Connection, keys: Sequence[str]) -> None:
    """Inside a transaction."""
    connection.write(sa.delete(events).where(events.c.event_key.in_(keys)))
    _drop_details(connection, keys)


def _drop_details(connection: Connection, keys: Sequence[str]) -> None:
    for table in (pieces, failures):
        connection.write(sa.delete(table).where(table.c.event_key.in_(keys)))
    references.forget(connection, keys)
    replies.forget(connection, keys)


def refusal_keys(connection: Connection, sources: Sequence[str]) -> list[str]:
    """The keys of kept refusals, including those that have expired but are not yet pruned."""
    query = sa.select(kept.c.request_key).where(kept.c.source.in_(sources))
    return [row.request_key for row in connection.read(query)]


def refusal(connection: Connection, key: str) -> KeptRequest | None:
    """Raises :class:`Unreadable`."""
    found = connection.read(sa.select(kept).where(kept.c.request_key == key))
    return kept_refusals.to_request(connection.keyring, found[0]) if found else None
