"""Giving each attempt and each handler a span, and a scope of its own in Sentry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from ..model import sentry
from ..model.records import Record
from . import tracing

P = ParamSpec("P")
T = TypeVar("T")


@contextmanager
def attempt(record: Record) -> Iterator[tracing.Span]:
    with sentry.isolated(record), tracing.attempt(record) as span:
        yield span


@contextmanager
def handler(record: Record, name: str) -> Iterator[tracing.Span]:
    with sentry.isolated(record, name), tracing.handler(record, name) as span:
        yield span


def carried(function: Callable[P, T]) -> Callable[P, T]:
    """``function``, made to run in the present scope and span on whichever thread calls it.

    Otherwise it would run in those of the event during which its thread happened to start.
    """
    in_scope, in_span = sentry.carried(), tracing.carried()

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with in_scope(), in_span():
            return function(*args, **kwargs)

    return call
