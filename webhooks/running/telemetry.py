"""Giving each attempt and each handler a span, and a scope of its own in Sentry."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ParamSpec, TypeVar

from ..model import sentry
from ..model.records import Record
from . import tracing

P = ParamSpec("P")
T = TypeVar("T")
Scope = Callable[[], AbstractContextManager[object]]

_UNOBSERVED = nullcontext(tracing.Span())


def attempt(record: Record) -> AbstractContextManager[tracing.Span]:
    return _both(sentry.isolated(record), tracing.attempt(record)) if _in_use() else _UNOBSERVED


def handler(record: Record, name: str) -> AbstractContextManager[tracing.Span]:
    if not _in_use():
        return _UNOBSERVED
    return _both(sentry.isolated(record, name), tracing.handler(record, name))


def present_scope() -> Scope:
    """A way for another thread to enter this thread's present scope and span.

    Otherwise it would run in those of the event during which that thread happened to start.
    """
    if not _in_use():
        return nullcontext
    in_scope, in_span = sentry.carried(), tracing.carried()

    @contextmanager
    def enter() -> Iterator[None]:
        with in_scope(), in_span():
            yield

    return enter


def carried(function: Callable[P, T]) -> Callable[P, T]:
    """``function``, made to run in the present scope on whichever thread calls it."""
    in_scope = present_scope()

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with in_scope():
            return function(*args, **kwargs)

    return call


def _in_use() -> bool:
    return tracing.is_in_use() or sentry.is_in_use()


@contextmanager
def _both(
    scope: AbstractContextManager[object], span: AbstractContextManager[tracing.Span]
) -> Iterator[tracing.Span]:
    with scope, span as started:
        yield started
