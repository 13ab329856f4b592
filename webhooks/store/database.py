"""The user's database, whichever way it was given to us."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from ..errors import ConfigurationError, Unavailable
from ..logs import log
from . import schema
from .dialects import Dialect, dialect_of
from .link import Link
from .transaction import current_transaction

#: What a database that is down, locked or out of connections raises. OSError is the lock file's.
DATABASE_ERRORS = (sa.exc.SQLAlchemyError, Unavailable, OSError)


def check_kind(db: object) -> None:
    if not isinstance(db, sa.Engine | sessionmaker) and _scoped_sessions(db) is None:
        raise ConfigurationError(
            "db must be a Flask-SQLAlchemy extension, a sessionmaker, a scoped_session or an "
            f"Engine, not {type(db).__name__}. A URL goes in WEBHOOKS_DATABASE_URL."
        )


def _scoped_sessions(db: object) -> scoped_session[Session] | None:
    sessions = db if isinstance(db, scoped_session) else getattr(db, "session", None)
    return sessions if isinstance(sessions, scoped_session) else None


class Database:
    def __init__(self, db: Any, *, auto_migrate: bool) -> None:
        self._scoped = _scoped_sessions(db)
        #: Whether users' code gets the app's usual session.
        self.shares_session = self._scoped is not None
        self.engine: sa.Engine = _engine_of(db)
        self.dialect: Dialect = dialect_of(self.engine)
        self._new_session: Callable[[], Session] = (
            db if isinstance(db, sessionmaker) else partial(Session, self.engine)
        )
        self._auto_migrate = auto_migrate
        self._schema_checked = False

    def session(self) -> Session:
        return self._scoped() if self._scoped is not None else self._new_session()

    def open_session(self) -> Session | None:
        """The app's usual session, if it has been made."""
        if self._scoped is not None and self._scoped.registry.has():
            return self._scoped()
        return None

    def commit_open_session(self) -> None:
        """Threads that each hold one connection and wait for a second would starve the pool."""
        if current_transaction():
            raise RuntimeError(
                "Events cannot be received or processed from inside a handler, once() or an "
                "idempotent view. Use hooks.after_commit()."
            )
        session = self.open_session()
        if session and not session.is_active:
            session.rollback()  # someone's flush has failed, and nothing is left to commit
        elif session and session.in_transaction():
            session.commit()

    @contextmanager
    def connect(self) -> Iterator[Link]:
        """A connection to tables that are up to date."""
        self.commit_open_session()
        if not self._schema_checked:
            self._check_schema()
        afterwards: list[Callable[[], object]] = []
        try:
            with self.dialect.connect() as connection:
                link = Link(connection, self.dialect)
                afterwards = link.afterwards
                yield link
        except sa.exc.DBAPIError:
            self._schema_checked = False  # the tables may be gone
            raise
        finally:
            for function in afterwards:
                try:
                    function()
                except Exception:
                    log.exception("%r failed after the commit and will not run again", function)
                    if session := self.open_session():
                        session.rollback()

    def revision(self) -> str | None:
        with self.dialect.connect() as connection:
            return schema.revision(connection)

    def migrate(self) -> None:
        with self.dialect.connect() as connection:
            link = Link(connection, self.dialect)
            with link.transaction(), self.dialect.lock_schema(connection):
                schema.upgrade(connection)

    def _check_schema(self) -> None:
        found = self.revision()
        if not schema.is_current(found):
            if not self._auto_migrate:
                raise ConfigurationError(
                    f"The webhook tables are {f'at revision {found}' if found else 'missing'}, "
                    f"this release needs revision {schema.HEAD}, and WEBHOOKS_AUTO_MIGRATE is "
                    "off. Run `flask webhooks migrate`."
                )
            self.migrate()
        self._schema_checked = True


def _engine_of(db: Any) -> sa.Engine:
    if isinstance(db, scoped_session):
        db = db.session_factory
    if isinstance(db, sessionmaker):
        # Flask-SQLAlchemy's own factory holds the extension in place of a bind.
        db = db.kw.get("bind") or db.kw.get("db")
    if isinstance(db, sa.Connection) or not isinstance(getattr(db, "engine", None), sa.Engine):
        raise ConfigurationError("The sessionmaker must be bound to an Engine: pass bind=engine.")
    engine: sa.Engine = db.engine
    return engine
