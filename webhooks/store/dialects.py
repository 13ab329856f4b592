"""What differs between the databases: locks, the start of a transaction, and inserts."""

import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from ..errors import ConfigurationError, Unavailable
from ..events import digest
from . import prepared
from .file_locks import FileLocks, locks_beside

_SCHEMA_LOCK = digest("schema")
_SCHEMA_WAIT = 60
_SYNCHRONOUS_NORMAL = 1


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
    def begin(self, connection: sa.Connection, *, durable: bool) -> None:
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


class PostgreSQL(Dialect):
    """Uses nothing that outlives a transaction, so PgBouncer's transaction mode works."""

    locks_end_with_commit = True
    _TRY_LOCK = sa.text("SELECT pg_try_advisory_xact_lock(:number)")
    _LOCK = sa.text("SELECT pg_advisory_xact_lock(:number)")

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        # Between transactions, autocommit spares a lone statement its BEGIN and its ROLLBACK.
        with self.engine.connect() as connection:
            was = driver(connection).autocommit
            driver(connection).autocommit = True
            try:
                yield connection
            finally:
                if not connection.invalidated:
                    driver(connection).autocommit = was

    def begin(self, connection: sa.Connection, *, durable: bool) -> None:
        driver(connection).autocommit = False
        if not durable:
            connection.exec_driver_sql("SET LOCAL synchronous_commit = off")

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
        connection.execute(self._LOCK, {"number": int(_SCHEMA_LOCK[-15:], 16)})
        yield


class MySQL(Dialect):
    # Lock names are server-wide, so each holds the database's.
    _NAME = "CONCAT('webhooks:', SHA1(CONCAT(DATABASE(), :key)))"
    _LOCK = sa.text(f"SELECT GET_LOCK({_NAME}, :wait)")
    _UNLOCK = sa.text(f"DO RELEASE_LOCK({_NAME})")
    _DUPLICATE_ENTRY = 1062

    def begin(self, connection: sa.Connection, *, durable: bool) -> None:
        # Said aloud, in case the engine is in autocommit mode.
        connection.exec_driver_sql("BEGIN")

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
        if not connection.scalar(self._LOCK, {"key": _SCHEMA_LOCK, "wait": _SCHEMA_WAIT}):
            raise Unavailable("another process is still migrating the webhook tables")
        try:
            yield
            connection.exec_driver_sql("COMMIT")
        finally:
            self.unlock(connection, _SCHEMA_LOCK)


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

    def begin(self, connection: sa.Connection, *, durable: bool) -> None:
        self._prepare_to_write(connection, durable)
        # A deferred transaction that reads and then writes fails at once if another has written.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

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


def dialect_of(engine: sa.Engine) -> Dialect:
    known: dict[str, Callable[[sa.Engine], Dialect]] = {
        "postgresql": PostgreSQL,
        "mysql": MySQL,
        "mariadb": MySQL,
        "sqlite": SQLite,
    }
    if engine.dialect.name not in known:
        raise ConfigurationError(
            f"Webhooks needs SQLite, PostgreSQL, MySQL or MariaDB, not {engine.dialect.name}."
        )
    return known[engine.dialect.name](engine)


def own_engine(url: str | sa.URL) -> sa.Engine:
    """An engine for a database that the app has not opened itself."""
    url = sa.make_url(url)
    if url.get_backend_name() != "sqlite":
        return sa.create_engine(url, pool_recycle=3600)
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
