"""Every use of something that Flask-RESTX and Flask-RESTful do not promise to keep.

A test tries it with both, so an upgrade that changes it fails there and not in production.
"""

from functools import partial
from typing import Any

from flask import Flask


def api_of(app: Flask, endpoint: str | None) -> Any:
    """The ``Api`` object that serves ``endpoint``, or ``None``."""
    # Each Api wraps the app's error handler in a partial. The app has no other reference to it.
    handler: object = app.handle_user_exception
    while isinstance(handler, partial) and handler.args:
        api: Any = getattr(handler.func, "__self__", None)
        if hasattr(api, "owns_endpoint") and api.owns_endpoint(endpoint):
            return api
        handler = handler.args[0]
    return None
