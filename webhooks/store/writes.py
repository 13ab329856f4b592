"""Telling whether a Session holds uncommitted writes, which SQLAlchemy does not track."""

import re
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction

_WRITE = re.compile(
    r"\s*(insert|update|delete|replace|merge|call|with\b.*\b(insert|update|delete))\b",
    re.IGNORECASE | re.DOTALL,
)
_have_written: WeakSet[sa.Connection] = WeakSet()


def holds_writes(session: Session) -> bool:
    if not session.is_active:  # a failed flush has rolled them back
        return False
    if session.new or session.deleted or any(map(session.is_modified, session.dirty)):
        return True
    return session.in_transaction() and session.connection() in _have_written


@sa.event.listens_for(Session, "after_begin")
def _start_clean(session: Session, begun: SessionTransaction, connection: sa.Connection) -> None:
    if not begun.nested:
        _have_written.discard(connection)


@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def _note_write(connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
    if _WRITE.match(statement):
        _have_written.add(connection)
