"""Noticing that the host app uses Alembic, without loading Alembic for an app that does not."""

import sys

from flask import Flask, appcontext_pushed

from ..store.schema import hide_from_autogenerate


def hide_tables_from_alembic(app: Flask) -> None:
    if "alembic" in sys.modules:
        hide_from_autogenerate()
    else:
        # The app may set Alembic up after registering us. Its commands run in an app context, so we
        # look again whenever one is pushed.
        appcontext_pushed.connect(_hide_once_set_up, app)


def _hide_once_set_up(app: Flask) -> None:
    if "migrate" in app.extensions or "alembic" in app.extensions:  # Flask-Migrate, Flask-Alembic
        hide_from_autogenerate()
