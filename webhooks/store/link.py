"""One connection, with its transactions and its locks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from ..errors import InProgress
from . import prepared
from .dialects import Dialect, driver
from .prepared import Executed


class Link:
    def __init__(self, connection: sa.Connection, dialect: Dialect) -> None:
        self.connection = connection
        self.dialect = dialect
        self.in_transaction = False
        #: To call once the connection is back in its pool, because they may need another.
        self.afterwards: list[Callable[[], object]] = []
        self._held: set[str] = set()
        self._held_for_transaction: list[str] = []

    def read(
        self, statement: sa.Executable, parameters: Mapping[str, Any] | None = None
    ) -> Sequence[Any]:
        self._leave_snapshot()
        return self.connection.execute(statement, parameters).all()

    def run_prepared(self, statement: sa.Executable, values: Mapping[str, Any]) -> Executed:
        """For the statements that every delivery runs."""
        self._leave_snapshot()
        return prepared.run(self.connection, statement, values)

    def _leave_snapshot(self) -> None:
        if not self.in_transaction:
            self.connection.rollback()  # or MySQL would answer as of the last read

    def write(self, statement: sa.Executable, parameters: Any = None) -> int:
        """Inside a transaction. Returns the number of rows matched."""
        return self.connection.execute(statement, parameters).rowcount

    def add_new(self, table: sa.Table, row: dict[str, Any]) -> bool:
        """Insert ``row`` unless its key is taken, and say whether it was new."""
        return self.dialect.insert_one(self.connection, table, row)

    def add_all_new(self, table: sa.Table, rows: list[dict[str, Any]]) -> None:
        self.connection.execute(self.dialect.insert_new(table), rows)

    @contextmanager
    def transaction(self, *, durable: bool = True) -> Iterator[None]:
        """Commit the block or none of it.

        A commit that is not ``durable`` survives our death, but perhaps not the database's. It
        is for writes that a durable commit follows before anything is acknowledged.
        """
        connection = self.connection
        connection.rollback()
        self.in_transaction = True
        try:
            with self.dialect.turn_to_write(connection):
                root = self.dialect.begin(connection, durable=durable)
                yield
                root.commit()
        except BaseException:
            self._roll_back()
            raise
        finally:
            self.in_transaction = False
            while self._held_for_transaction:
                self._unlock(self._held_for_transaction.pop())
            if not connection.invalidated:
                self.dialect.end(connection)

    def _roll_back(self) -> None:
        try:
            self.connection.rollback()
            if not self.connection.invalidated:
                # After a failed COMMIT, SQLAlchemy takes the transaction for ended; SQLite doesn't.
                driver(self.connection).rollback()
        except Exception:
            with suppress(Exception):
                self.connection.invalidate()

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Hold ``key`` across transactions, or raise :class:`InProgress`.

        Where locks end with a commit this holds nothing, and each transaction takes its own.
        """
        if self.dialect.locks_end_with_commit:
            yield
            return
        self._take(key)
        try:
            yield
        finally:
            self._unlock(key)

    def lock_for_transaction(self, key: str) -> None:
        """Hold ``key`` until this transaction ends, or raise :class:`InProgress`."""
        if key not in self._held:
            self._take(key)
            self._held_for_transaction.append(key)

    def _take(self, key: str) -> None:
        if not self.dialect.try_lock(self.connection, key):
            raise InProgress("Someone else is working on this right now.")
        self._held.add(key)

    def _unlock(self, key: str) -> None:
        self._held.discard(key)
        self.dialect.unlock(self.connection, key)
