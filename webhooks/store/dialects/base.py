"""What each database must provide."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sqlalchemy as sa

from ...events import digest
from .. import prepared

SCHEMA_LOCK = digest("schema")


def driver(connection: sa.Connection) -> Any:
    return connection.connection.dbapi_connection


def describe(error: BaseException) -> str:
    """A database error in one line, without the statement and its parameters."""
    cause = getattr(error, "orig", None) or error
    return " ".join(str(cause).split()) or type(cause).__name__


class Dialect(ABC):
    #: Whether locks end with the transaction that took them, and need one to be taken.
    locks_end_with_commit = False

    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine

    def connect(self) -> AbstractContextManager[sa.Connection]:
        return self.engine.connect()

    def turn_to_write(self, connection: sa.Connection) -> AbstractContextManager[object]:
        """Held around each transaction."""
        return nullcontext()

    @abstractmethod
    def begin(self, connection: sa.Connection, *, durable: bool) -> sa.RootTransaction:
        """Start a transaction. One that is not ``durable`` may commit without a disk flush."""

    def end(self, connection: sa.Connection) -> None:
        """Undo what ``begin`` set, after the commit or rollback."""
        return None

    @abstractmethod
    def try_lock(self, connection: sa.Connection, key: str) -> bool:
        """Take, without waiting, a lock that dies with its holder."""

    def unlock(self, connection: sa.Connection, key: str) -> None:
        return None

    @staticmethod
    @abstractmethod
    def insert_new(table: sa.Table) -> sa.Insert:
        """An INSERT that passes over rows whose key is taken, and hides no other error."""

    def insert_one(self, connection: sa.Connection, table: sa.Table, row: Any) -> bool:
        return prepared.run(connection, self.insert_new(table), row).rowcount == 1

    def insert_and_commit(
        self, connection: sa.Connection, table: sa.Table, row: Any, *, durable: bool
    ) -> bool:
        """``insert_one`` as a transaction of its own, in as few round trips as can be."""
        added = self.insert_one(connection, table, row)
        connection.commit()
        return added

    def lock_schema(self, connection: sa.Connection) -> AbstractContextManager[None]:
        """Inside a transaction: wait until no one else is migrating."""
        return nullcontext()
