"""PostgreSQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from .. import prepared
from .base import SCHEMA_LOCK, Dialect, driver


class PostgreSQL(Dialect):
    """Uses nothing that outlives a transaction, so PgBouncer's transaction mode works."""

    locks_end_with_commit = True
    _TRY_LOCK = sa.text("SELECT pg_try_advisory_xact_lock(:number)")
    _LOCK = sa.text("SELECT pg_advisory_xact_lock(:number)")

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        # Between transactions, autocommit spares a lone statement its BEGIN and its ROLLBACK.
        with self.engine.connect() as connection:
            driver(connection).commit()  # whatever the app's pool listeners have SET
            was = driver(connection).autocommit
            driver(connection).autocommit = True
            try:
                yield connection
            finally:
                if not connection.invalidated:
                    driver(connection).autocommit = was

    def begin(self, connection: sa.Connection, *, durable: bool) -> sa.RootTransaction:
        driver(connection).autocommit = False  # first: the app's `begin` listeners may SET LOCAL
        root = connection.begin()
        if not durable:
            connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
        return root

    def end(self, connection: sa.Connection) -> None:
        driver(connection).autocommit = True

    def try_lock(self, connection: sa.Connection, key: str) -> bool:
        return bool(connection.scalar(self._TRY_LOCK, {"number": int(key[-15:], 16)}))

    @staticmethod
    @cache
    def insert_new(table: sa.Table) -> sa.Insert:
        statement = postgresql.insert(table).on_conflict_do_nothing().inline()
        return statement.execution_options(preserve_rowcount=True)

    @classmethod
    @cache
    def _insert_without_flush(cls, table: sa.Table) -> sa.Executable:
        relax = sa.literal_column("set_config('synchronous_commit', 'off', true)", sa.String)
        return cls.insert_new(table).returning(relax)

    def insert_and_commit(
        self, connection: sa.Connection, table: sa.Table, row: Any, *, durable: bool
    ) -> bool:
        statement = self.insert_new(table) if durable else self._insert_without_flush(table)
        return prepared.run(connection, statement, row).rowcount == 1

    @contextmanager
    def lock_schema(self, connection: sa.Connection) -> Iterator[None]:
        # A stricter level would hide the tables that the lock's last holder made.
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        connection.execute(self._LOCK, {"number": int(SCHEMA_LOCK[-15:], 16)})
        yield
