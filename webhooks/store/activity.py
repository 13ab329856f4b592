"""What a Session's transaction has done so far, which SQLAlchemy does not track.

A write is known by what SQLAlchemy compiled or by what the database reports, never by its text.
"""

import re
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.sql.expression import (
    ReleaseSavepointClause,
    RollbackToSavepointClause,
    SavepointClause,
)

from .dialects import OWN, driver
from .private import connections_of

_SAVEPOINT_ENDS = (ReleaseSavepointClause, RollbackToSavepointClause)
_WRITE_TAGS = ("INSERT", "UPDATE", "DELETE", "MERGE", "CALL")
# This guess is safe to get wrong: it only decides whether a warning is logged.
_LOOKS_LIKE_A_SETTING = re.compile(r"^\s*(set|use)\s|set_config", re.IGNORECASE | re.MULTILINE)


@dataclass(slots=True)
class Activity:
    wrote: bool = False
    #: It ran a statement that may have done anything, such as choosing a schema.
    opaque: bool = False
    changed_a_setting: bool = False
    #: SQLite counts the rows that a connection changes. This was the count at the start.
    changes: int | None = None


_activities: WeakKeyDictionary[sa.Connection, Activity] = WeakKeyDictionary()


def start(connection: sa.Connection) -> None:
    """A Session has begun a transaction on ``connection``."""
    _activities[connection] = Activity(changes=_changes(connection))


def activity_of(connection: sa.Connection) -> Activity:
    found = _activities.get(connection) or Activity()
    if found.changes is not None and not connection.invalidated:
        found.wrote |= _changes(connection) != found.changes
    return found


def note_statement(
    connection: sa.Connection, cursor: Any, sql: str, values: object, context: Any, many: bool
) -> None:
    """A listener for ``after_cursor_execute``."""
    activity = _activities.get(connection)
    if activity is None or context is None:
        return
    if context.is_crud:
        activity.wrote = True
    elif is_opaque(sql, context):
        activity.opaque = True
        tag = getattr(cursor, "statusmessage", None) or ""
        if tag.startswith(_WRITE_TAGS) or (cursor.description is None and cursor.rowcount > 0):
            activity.wrote = True
        elif _LOOKS_LIKE_A_SETTING.search(sql):
            activity.changed_a_setting = True


def is_opaque(sql: str, context: Any) -> bool:
    """Whether a statement may have done something that we cannot see.

    Our own statements, savepoints, and queries on tables that SQLAlchemy built cannot.
    """
    if context.is_crud or OWN.keys() <= context.execution_options.keys():
        return False
    if isinstance(_built_from(context), (SavepointClause, *_SAVEPOINT_ENDS)):
        return False
    return bool(context.is_text) or "\nFROM " not in sql or "set_config" in sql


def ends_a_savepoint(context: Any) -> bool:
    return isinstance(_built_from(context), _SAVEPOINT_ENDS)


def rolls_back(context: Any) -> bool:
    return isinstance(_built_from(context), RollbackToSavepointClause)


def holds_writes(session: Session) -> bool:
    if not session.is_active:  # a failed flush has rolled them back
        return False
    if session.new or session.deleted or any(map(session.is_modified, session.dirty)):
        return True
    return any(activity_of(connection).wrote for connection in connections_of(session))


def _built_from(context: Any) -> object:
    return getattr(getattr(context, "compiled", None), "statement", None)


def _changes(connection: sa.Connection) -> int | None:
    return getattr(driver(connection), "total_changes", None)
