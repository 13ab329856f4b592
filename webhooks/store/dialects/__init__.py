"""What differs between the databases: locks, the start of a transaction, and inserts."""

from collections.abc import Callable

import sqlalchemy as sa

from ...errors import ConfigurationError, missing_extra
from .base import OWN, Dialect, Scope, Standing, describe, driver
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import SQLite, sqlite_engine

__all__ = ["OWN", "Dialect", "Scope", "Standing", "describe", "dialect_of", "driver", "own_engine"]

# For each database: our extra, and the driver that it installs.
_EXTRAS = {
    "postgresql": ("postgresql", "psycopg"),
    "mysql": ("mysql", "pymysql"),
    "mariadb": ("mysql", "pymysql"),
}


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
    try:
        return sa.create_engine(url, pool_recycle=3600)
    except ImportError as error:
        if url.get_backend_name() not in _EXTRAS:
            raise
        raise _missing_driver(url, error) from None


def _missing_driver(url: sa.URL, error: ImportError) -> ConfigurationError:
    backend = url.get_backend_name()
    extra, installed_driver = _EXTRAS[backend]
    advice = missing_extra(f"A {backend}+{installed_driver}:// URL", extra)
    if url.get_driver_name() == installed_driver:
        return advice
    # The extra alone would not help, because this URL asks for another driver.
    return ConfigurationError(
        f"The driver for {url.drivername}:// cannot be loaded: {error}. "
        f"Install it, or change the URL. {advice}"
    )
