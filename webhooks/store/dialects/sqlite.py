"""SQLite."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from .base import Dialect, driver
from .file_locks import FileLocks, locks_beside

_SYNCHRONOUS_NORMAL = 1


class SQLite(Dialect):
    def __init__(self, engine: sa.Engine) -> None:
        super().__init__(engine)
        # These pools hand every caller the same connection.
        shared = isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool)
        self._one_at_a_time = threading.RLock() if shared else nullcontext()
        self._locks: FileLocks | None = None

    def turn_to_write(self, connection: sa.Connection) -> AbstractContextManager[object]:
        return self._locks_of(connection).writers_turn()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        with self._one_at_a_time, self.engine.connect() as connection:
            yield connection

    def begin(self, connection: sa.Connection, *, durable: bool) -> sa.RootTransaction:
        root = connection.get_transaction() or connection.begin()
        self._prepare_to_write(connection, durable)
        # A deferred transaction that reads and then writes fails at once if another has written.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return root

    def end(self, connection: sa.Connection) -> None:
        if level := connection.info.pop("webhooks.relaxed_from", None):
            driver(connection).execute(f"PRAGMA synchronous = {level}")

    def insert_and_commit(
        self, connection: sa.Connection, table: sa.Table, row: Any, *, durable: bool
    ) -> bool:
        # In autocommit the write lock is taken and freed without Python running in between.
        if not connection.in_transaction():
            connection.begin()
        raw = driver(connection)
        self._prepare_to_write(connection, durable)
        usual, raw.isolation_level = raw.isolation_level, None
        try:
            with self.turn_to_write(connection):
                return self.insert_one(connection, table, row)
        finally:
            if not connection.invalidated:
                raw.isolation_level = usual
                self.end(connection)

    def _prepare_to_write(self, connection: sa.Connection, durable: bool) -> None:
        raw, info = driver(connection), connection.info
        if raw.in_transaction:  # some engines are set up to issue a plain BEGIN
            connection.exec_driver_sql("ROLLBACK")
        if durable:
            return
        if "webhooks.wal_level" not in info:
            mode, level = (
                connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
                for name in ("journal_mode", "synchronous")
            )
            info["webhooks.wal_level"] = level if mode == "wal" else 0
        # Only in WAL mode can a flush be left to the next commit at no risk to the file.
        if info["webhooks.wal_level"] > _SYNCHRONOUS_NORMAL:
            info["webhooks.relaxed_from"] = info["webhooks.wal_level"]
            raw.execute(f"PRAGMA synchronous = {_SYNCHRONOUS_NORMAL}")

    def try_lock(self, connection: sa.Connection, key: str) -> bool:
        return self._locks_of(connection).acquire(key)

    def _locks_of(self, connection: sa.Connection) -> FileLocks:
        if self._locks is None:
            path = connection.exec_driver_sql("PRAGMA database_list").all()[0][2]
            self._locks = locks_beside(path) if path else FileLocks(None)
        return self._locks

    def unlock(self, connection: sa.Connection, key: str) -> None:
        if self._locks:
            self._locks.release(key)

    @staticmethod
    @cache
    def insert_new(table: sa.Table) -> sa.Insert:
        return sqlite.insert(table).on_conflict_do_nothing()


def sqlite_engine(url: sa.URL) -> sa.Engine:
    if url.database in (None, "", ":memory:"):
        return sa.create_engine(
            url, poolclass=sa.StaticPool, connect_args={"check_same_thread": False}
        )
    engine = sa.create_engine(url)
    sa.event.listen(engine, "connect", _make_durable_and_concurrent)
    return engine


def _make_durable_and_concurrent(connection: sqlite3.Connection, record: object) -> None:
    # Switching to WAL fails without waiting while another process does the same.
    for _ in range(100):
        with suppress(sqlite3.OperationalError):
            connection.execute("PRAGMA journal_mode = WAL").close()
            break
        time.sleep(0.02)
    connection.execute("PRAGMA synchronous = FULL").close()
