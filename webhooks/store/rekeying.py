"""Bringing every stored value under the first key, in batches that hold up no delivery.

A value names its own key, so any mixture of old and new is readable, and a run that is killed
leaves nothing to repair. Rows are locked only while they are rewritten, and never waited for.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..errors import Unreadable
from ..model.records import ERASED, now
from . import backfills, kept_refusals, keys, rows, tables
from .connection import Connection
from .database import Database
from .encryption import Keyring, Place, damaged, is_encrypted
from .holding import HeldConnection

ROWS_A_BATCH = 100
_BYTES_A_BATCH = 4 * rows.PIECE_BYTES
_PAUSES_FOR_BUSY_ROWS = (0.1, 0.4, 1.5)
#: An attempt that began longer ago than this has probably crashed.
_LONGEST_ATTEMPT = timedelta(minutes=1)
_ZLIB = b"\x78"

Changes = dict[str, Any]


@dataclass
class Batch:
    """What became of some rows."""

    what: str
    changed: int = 0
    #: Those that someone else holds, by the first column of their primary key.
    busy: list[Any] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)


class _Kind(NamedTuple):
    what: str
    #: The largest of the table's encrypted columns.
    column: sa.Column[Any]
    #: New values for a row's columns, or none if it is up to date. Raises ``Unreadable``.
    changes: Callable[[Keyring, Any], Changes]
    wanted: sa.ColumnElement[bool]

    @property
    def leading(self) -> sa.Column[Any]:
        return next(iter(self.column.table.primary_key))


def rekey(database: Database, *, dry_run: bool = False) -> Iterator[Batch]:
    """It decrypts the rows that are up to date too, so it finds every row that was altered."""
    with HeldConnection(database, background=True) as held:
        for kind in _KINDS:
            busy: list[Any] = []
            for some in _batches(held.get(), kind):
                batch = _rekey(held.get(), kind, some, dry_run)
                busy, batch.busy = busy + batch.busy, []
                yield batch
            for pause in _PAUSES_FOR_BUSY_ROWS:
                time.sleep(pause if busy else 0)
                again = [_rekey(held.get(), kind, [each], dry_run) for each in busy]
                busy = [each for batch in again for each in batch.busy]
                yield Batch(kind.what, sum(batch.changed for batch in again))
            yield Batch(kind.what, busy=busy)


def _batches(connection: Connection, kind: _Kind) -> Iterator[list[Any]]:
    sizes = sa.select(kind.leading, sa.func.length(kind.column)).where(kind.wanted)
    query = sizes = sizes.order_by(kind.leading).limit(ROWS_A_BATCH)
    while found := connection.read(query):
        fit = sum(total <= _BYTES_A_BATCH for total in accumulate(size or 0 for _, size in found))
        some = [leading for leading, _ in found[: max(fit, 1)]]
        yield some
        query = sizes.where(kind.leading > some[-1])


def _rekey(connection: Connection, kind: _Kind, some: Sequence[Any], dry_run: bool) -> Batch:
    table, name, batch = kind.column.table, kind.leading.name, Batch(kind.what)
    query = sa.select(table).where(kind.leading.in_(sa.bindparam("keys", expanding=True)))
    query = query.where(kind.wanted)

    def stale(found: Sequence[Any], errors: list[Unreadable]) -> Iterator[tuple[Any, Changes]]:
        for row in found:
            try:
                if changes := kind.changes(connection.keyring, row):
                    yield row, changes
            except Unreadable as error:
                errors.append(error)

    def identity(row: Any) -> tuple[Any, ...]:
        return tuple(getattr(row, column.name) for column in table.primary_key)

    seen = [row for row, _ in stale(connection.read(query, {"keys": some}), batch.unreadable)]
    if dry_run or not seen:
        batch.changed = len(seen)
        return batch
    if table is tables.events and connection.dialect.locks_end_with_commit:
        # Skip running events. An attempt holds no lock between its transactions, and would stop
        # if it then found the row locked by us.
        started = table.c.started_at
        query = query.where(started.is_(None) | (started < now() - _LONGEST_ATTEMPT))
    with connection.transaction():
        # Read again under the lock, or we could bring back what has just been erased or pruned.
        leading = {"keys": [getattr(row, name) for row in seen]}
        locked = connection.read(query.with_for_update(skip_locked=True), leading)
        for row, changes in stale(locked, []):
            this = (column == getattr(row, column.name) for column in table.primary_key)
            batch.changed += connection.write(sa.update(table).where(*this), changes)
    reached = set(map(identity, locked))
    batch.busy = [getattr(row, name) for row in seen if identity(row) not in reached]
    return batch


def _renewed(keyring: Keyring, row: Any, column: str, place: Place) -> Changes:
    stored = getattr(row, column)
    if stored is None:
        return {}
    if isinstance(stored, str):
        text = keyring.decrypt_text(stored, place)
        return {} if keyring.is_current(stored) else {column: keyring.encrypt_text(text, place)}
    plain = keyring.decrypt(stored, place)
    return {} if keyring.is_current(stored) else {column: keyring.encrypt(plain, place)}


def _event(keyring: Keyring, row: Any) -> Changes:
    with rows.naming(row):
        # A value whose marker was altered must not pass for a plain one.
        if row.content and not (is_encrypted(row.content) or row.content.startswith(_ZLIB)):
            raise damaged()
        content = _renewed(keyring, row, "content", rows.piece_place(row.event_key, 0))
        if row.defect == ERASED:
            return content
        return content | _renewed(keyring, row, "defect", rows.defect_place(row.event_key))


def _piece(keyring: Keyring, row: Any) -> Changes:
    return _renewed(keyring, row, "content", rows.piece_place(row.event_key, row.position))


def _failure(keyring: Keyring, row: Any) -> Changes:
    renewed = rows.failure_row(keyring, row.event_key, rows.to_failure(keyring, row))
    if keyring.is_current(row.error) and keyring.is_current(row.traceback):
        return {}
    return {column: renewed[column] for column in ("error", "cause", "traceback")}


def _result(keyring: Keyring, row: Any) -> Changes:
    return _renewed(keyring, row, "result", keys.result_place(row.digest))


def _refusal(keyring: Keyring, row: Any) -> Changes:
    return _renewed(keyring, row, "content", kept_refusals.place(row.request_key, row.source))


def _problem(keyring: Keyring, row: Any) -> Changes:
    return _renewed(keyring, row, "problem", backfills.problem_place(row.source))


_events, _keys = tables.events.c, tables.keys.c
_KINDS = (
    _Kind(
        "event", _events.content, _event, _events.content.is_not(None) | _events.defect.is_not(None)
    ),
    _Kind("payload piece", tables.pieces.c.content, _piece, sa.true()),
    _Kind("failure", tables.failures.c.traceback, _failure, sa.true()),
    _Kind("result", _keys.result, _result, _keys.kind.in_(list(map(str, keys.ENCRYPTED_KINDS)))),
    _Kind("kept refusal", tables.kept_refusals.c.content, _refusal, sa.true()),
    _Kind("backfill error", tables.backfills.c.problem, _problem, sa.true()),
)
