"""MySQL and MariaDB."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from ...errors import Unavailable
from .base import SCHEMA_LOCK, Dialect

_SCHEMA_WAIT = 60


class MySQL(Dialect):
    # Lock names are server-wide, so each holds the database's.
    _NAME = "CONCAT('webhooks:', SHA1(CONCAT(DATABASE(), :key)))"
    _LOCK = sa.text(f"SELECT GET_LOCK({_NAME}, :wait)")
    _UNLOCK = sa.text(f"DO RELEASE_LOCK({_NAME})")
    _DUPLICATE_ENTRY = 1062

    def begin(self, connection: sa.Connection, *, durable: bool) -> sa.RootTransaction:
        root = connection.begin()
        connection.exec_driver_sql("BEGIN")  # in case the engine is in autocommit mode
        return root

    def try_lock(self, connection: sa.Connection, key: str) -> bool:
        return bool(connection.scalar(self._LOCK, {"key": key, "wait": 0}))

    def unlock(self, connection: sa.Connection, key: str) -> None:
        if not connection.invalidated:
            try:
                connection.execute(self._UNLOCK, {"key": key})
            except sa.exc.DBAPIError:
                connection.invalidate()  # closing frees it; the pool would keep it held

    @staticmethod
    @cache
    def insert_new(table: sa.Table) -> sa.Insert:
        # INSERT IGNORE would also truncate values in silence.
        column = table.c[1]
        return mysql.insert(table).on_duplicate_key_update({column.name: column})

    def insert_one(self, connection: sa.Connection, table: sa.Table, row: Any) -> bool:
        # The row count of ON DUPLICATE KEY UPDATE is 1 either way.
        try:
            connection.execute(sa.insert(table), row)
        except sa.exc.IntegrityError as error:
            if f"{self._DUPLICATE_ENTRY}" not in str(error.orig):
                raise
            return False
        return True

    @contextmanager
    def lock_schema(self, connection: sa.Connection) -> Iterator[None]:
        if not connection.scalar(self._LOCK, {"key": SCHEMA_LOCK, "wait": _SCHEMA_WAIT}):
            raise Unavailable("another process is still migrating the webhook tables")
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            self.unlock(connection, SCHEMA_LOCK)
