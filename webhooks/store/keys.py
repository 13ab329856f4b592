"""Keys under a unique constraint, each with a fingerprint, a result and an expiry."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..model.events import digest
from ..model.records import now
from .connection import Connection
from .tables import keys

_THIS = keys.c.digest == sa.bindparam("key")
_READ = sa.select(keys.c.fingerprint, keys.c.result, keys.c.expires_at).where(_THIS)
_READ_LATEST = _READ.with_for_update(read=True)
_UPDATE = sa.update(keys).where(_THIS)
_LONG_AGO = datetime(1970, 1, 1, tzinfo=UTC)


class Entry(NamedTuple):
    fingerprint: str | None
    result: bytes | None
    expires_at: datetime


def find(connection: Connection, key: str) -> Entry | None:
    """The key's entry, unless it has expired.

    Inside a transaction, this may miss a key that was stored after the transaction began.
    """
    found = [Entry(*row) for row in connection.read(_READ, {"key": key})]
    return found[0] if found and found[0].expires_at > now() else None


def claim(connection: Connection, key: str, kind: str, entry: Entry) -> Entry | None:
    """Store ``entry`` in this transaction, or return the live one that holds the key.

    It inserts first and then reads with a lock: a plain read would come from a snapshot that may
    be older than the other's commit, and locking a missing row deadlocks on MySQL.
    """
    row = {"digest": key, "kind": str(kind), **entry._asdict()}
    if connection.add_new(keys, row):
        return None
    if connection.reads_conflict:
        found = [_update_without_reading(connection, row, {"kind": keys.c.kind})]
    else:
        found = [Entry(*each) for each in connection.read(_READ_LATEST, {"key": key})]
    if not found:  # pruned this instant
        return claim(connection, key, kind, entry)
    if found[0].expires_at > now():
        return found[0]
    replace(connection, key, entry)
    return None


def replace(connection: Connection, key: str, entry: Entry) -> None:
    if connection.reads_conflict:
        # If the key's row has gone, this one is inserted instead. It has already expired, which is
        # how we tell that the row was missing.
        gone = {"digest": key, "kind": "", "expires_at": _LONG_AGO}
        kept = _update_without_reading(connection, gone, entry._asdict()).expires_at != _LONG_AGO
    else:
        kept = connection.write(_UPDATE, {"key": key, **entry._asdict()}) > 0
    if not kept:
        raise RuntimeError("The key was rolled back in the middle of its own work.")


def _update_without_reading(
    connection: Connection, row: dict[str, Any], changes: dict[str, Any]
) -> Entry:
    found = connection.dialect.update_without_reading(connection.core, keys.c.digest, row, changes)
    return Entry(found.fingerprint, found.result, found.expires_at)


def set_canonical(connection: Connection, key: str, entry: Entry, canonical: str) -> None:
    """Store a second fingerprint for ``key``, of the same content in its canonical form.

    It gets a second row, because processes of release 0.1.0 read the key's row. The second's name
    includes the first fingerprint, so it no longer matches once they reuse the key.
    """
    name, second = digest(key, entry.fingerprint), Entry(canonical, None, entry.expires_at)
    if claim(connection, name, "canonical", second):
        replace(connection, name, second)


def canonical_of(connection: Connection, key: str, entry: Entry) -> str | None:
    # The locking read sees a row that is newer than this transaction's snapshot.
    query = _READ_LATEST if connection.in_transaction else _READ
    found = connection.read(query, {"key": digest(key, entry.fingerprint)})
    return Entry(*found[0]).fingerprint if found else None
