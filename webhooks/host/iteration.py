"""Iterators that need an app context, and may be read after it has ended."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import TypeVar

from flask import current_app, has_app_context

T = TypeVar("T")


def in_this_app(items: Iterator[T]) -> Iterator[T]:
    """Takes each item in a context of the current app. None is left pushed between two items."""
    app = current_app.app_context().app

    def each() -> Iterator[T]:
        while True:
            is_inside = has_app_context() and current_app == app
            with nullcontext() if is_inside else app.app_context():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    return each()
