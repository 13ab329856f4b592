"""What differs between the databases: locks, the start of a transaction, and inserts."""

from collections.abc import Callable

import sqlalchemy as sa

from ...errors import ConfigurationError
from .base import OWN, Dialect, Scope, Standing, describe, driver
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import SQLite, sqlite_engine

__all__ = ["OWN", "Dialect", "Scope", "Standing", "describe", "dialect_of", "driver", "own_engine"]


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
    if url.get_backend_name() == "sqlite":
        return sqlite_engine(url)
    return sa.create_engine(url, pool_recycle=3600)
