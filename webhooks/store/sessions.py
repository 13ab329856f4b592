"""The app's Sessions and their engine, whichever kind of ``db`` we were given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from ..errors import ConfigurationError
from .schema import schema_of


@dataclass(frozen=True)
class Sessions:
    engine: sa.Engine
    factory: sessionmaker[Session]
    #: Gives the Session for users' code.
    get: Callable[[], Session]
    #: Gives the app's usual Session if it has been made. ``None`` if the app has no usual one.
    get_usual: Callable[[], Session | None] | None = None
    #: The connection to which a test has bound them, inside a transaction that it will roll back.
    lent: sa.Connection | None = None
    #: Whether the extension's ``session`` has since been replaced by one that is bound like that.
    is_displaced: Callable[[], bool] = lambda: False

    def usual(self) -> Session | None:
        return self.get_usual() if self.get_usual else None

    def is_ours(self, bind: sa.Engine | sa.Connection) -> bool:
        """Whether it uses our engine, or a copy of it that ``execution_options()`` made."""
        return bind.engine.pool is self.engine.pool

    def has_tables_of(self, other: "Sessions") -> bool:
        """Whether it finds the same webhook tables as we do.

        Copies of one engine that map schemas differently each have tables of their own.
        """
        return self.is_ours(other.engine) and schema_of(self.engine) == schema_of(other.engine)


def check_kind(db: object) -> None:
    if not (isinstance(db, sa.Engine | sessionmaker) or _is_lite(db) or _scoped(db) is not None):
        raise ConfigurationError(
            "db must be a Flask-SQLAlchemy or Flask-SQLAlchemy-Lite extension, a sessionmaker, a "
            f"scoped_session or an Engine, not {type(db).__name__}. A URL goes in "
            "WEBHOOKS_DATABASE_URL."
        )


def sessions_of(db: Any) -> Sessions:
    """The Sessions of any kind of ``db``. If that is an extension, this needs an app context."""
    check_kind(db)
    return _sessions_on(_engine_of(db), db)


def lent_sessions(db: Any) -> Sessions | None:
    """The Sessions of ``db``, if they are bound to one connection that is in a transaction."""
    scoped = _scoped(db)
    factory = db.sessionmaker if _is_lite(db) else scoped.session_factory if scoped else db
    if not isinstance(factory, sessionmaker):
        return None
    engines = getattr(factory.kw.get("db"), "engines", {})
    if not any(isinstance(it, sa.Connection) for it in (factory.kw.get("bind"), engines.get(None))):
        return None
    bind = factory().get_bind()  # Flask-SQLAlchemy's own Session ignores `bind`
    if not (isinstance(bind, sa.Connection) and bind.in_transaction()):
        return None
    return replace(_sessions_on(bind.engine, db), lent=bind)


def _sessions_on(engine: sa.Engine, db: Any) -> Sessions:
    if _is_lite(db):
        return Sessions(engine, db.sessionmaker, db.get_session, db.get_session)
    if (scoped := _scoped(db)) is not None:
        return Sessions(
            engine,
            scoped.session_factory,
            scoped,
            lambda: scoped() if scoped.registry.has() else None,
            is_displaced=lambda: _scoped(db) is not scoped and lent_sessions(db) is not None,
        )
    factory = db if isinstance(db, sessionmaker) else sessionmaker(engine)
    return Sessions(engine, factory, factory)


def _is_lite(db: object) -> bool:
    # Look at the class, because reading these properties needs an app context.
    return all(hasattr(type(db), name) for name in ("sessionmaker", "get_session", "engines"))


def _scoped(db: object) -> scoped_session[Session] | None:
    sessions = db if isinstance(db, scoped_session) else getattr(db, "session", None)
    return sessions if isinstance(sessions, scoped_session) else None


def _engine_of(db: Any) -> sa.Engine:
    if isinstance(db, scoped_session):
        db = db.session_factory
    if isinstance(db, sessionmaker):
        # Flask-SQLAlchemy's own factory holds the extension in place of a bind.
        db = db.kw.get("bind") or db.kw.get("db")
    try:
        engine = getattr(db, "engine", None)
    except KeyError:
        raise ConfigurationError(
            "The extension has named binds but no default database for the webhook tables. Set "
            "SQLALCHEMY_DATABASE_URI (for Flask-SQLAlchemy-Lite, the 'default' engine) to the one "
            "that handlers write to, or pass Webhooks() a sessionmaker that is bound to it."
        ) from None
    if isinstance(db, sa.Connection) or not isinstance(engine, sa.Engine):
        raise ConfigurationError(
            "The sessionmaker must be bound to an Engine: pass bind=engine. In a test that rolls "
            "back an outer transaction, set TESTING and begin that transaction first."
        )
    return engine
