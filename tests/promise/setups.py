"""The matrix. docs/reference/databases.rst lists the same set-ups."""

import sys
from typing import NamedTuple

import pytest

from ..support.services import DRIVERS, MYSQLS

POSTGRESQL = ["postgresql", *DRIVERS]
MYSQL = ["mariadb", *MYSQLS]
SERVERS = [*POSTGRESQL, *MYSQL]
ALL = ["sqlite", *SERVERS]


class Setup(NamedTuple):
    kind: str
    engine_options: dict


def _setups(kind, levels):
    yield pytest.param(Setup(kind, {}), id=f"{kind}-default")
    for level in levels:
        if (kind, level) != ("sqlite", "SERIALIZABLE"):  # which is SQLite's default
            yield pytest.param(Setup(kind, {"isolation_level": level}), id=f"{kind}-{level}")
    if kind == "sqlite":
        too_old = sys.version_info < (3, 12)
        skip = pytest.mark.skipif(too_old, reason="sqlite3's autocommit needs Python 3.12")
        for value in (True, False):
            setup = Setup(kind, {"connect_args": {"autocommit": value}})
            yield pytest.param(setup, id=f"sqlite-driver_autocommit_{value}", marks=skip)


def on(kinds, levels=("AUTOCOMMIT", "SERIALIZABLE")):
    """Run a test on these kinds of database, as they come and at each isolation level."""
    return pytest.mark.parametrize(
        "setup", [setup for kind in kinds for setup in _setups(kind, levels)]
    )
