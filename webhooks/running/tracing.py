"""OpenTelemetry's spans. All of it does nothing unless the app has set a tracer provider."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from ..model.records import Outcome, Record
from ..model.sentry import names_of
from ..model.text import printable
from .failures import failure_of, outcome_of

if TYPE_CHECKING:
    from opentelemetry import trace


class Span:
    """Another thread may end it, when the one that began it hangs. Only the first end counts."""

    def __init__(self, span: "trace.Span | None" = None) -> None:
        self._span = span

    def end(self, outcome: str = "", error: BaseException | None = None) -> None:
        if not (self._span and self._span.is_recording()):
            return
        from opentelemetry.trace import StatusCode

        if outcome:
            self._span.set_attribute("webhooks.outcome", str(outcome))
        if error and outcome_of(error) is not Outcome.RETRY:
            failure = failure_of("", error)
            self._span.set_attribute("error.type", type(error).__qualname__)
            self._span.set_status(StatusCode.ERROR, printable(failure.error))
            # `record_exception` would raise for an exception whose `__str__` does.
            details = {
                "exception.type": type(error).__qualname__,
                "exception.message": failure.error.partition(": ")[2],
                "exception.stacktrace": failure.traceback,
            }
            self._span.add_event("exception", details)
        self._span.end()


_NO_SPAN = nullcontext(Span())


def is_in_use() -> bool:
    # An app that has set up tracing has imported this, so no other app pays for the import.
    module = sys.modules.get("opentelemetry.trace")
    # Libraries such as redis-py import it too. Until a provider is set, spans go nowhere.
    get_provider = getattr(module, "get_tracer_provider", None)
    return get_provider is not None and type(get_provider()).__name__ != "ProxyTracerProvider"


def delivery(source: str) -> AbstractContextManager[Span]:
    if not is_in_use():
        return _NO_SPAN
    return _span(f"receive {source}", {"webhooks.source": source})


def attempt(record: Record) -> AbstractContextManager[Span]:
    """It is linked to the span that stored the event, unless that is its parent."""
    if not is_in_use():
        return _NO_SPAN
    origin = None if record.traceparent == traceparent() else record.traceparent
    return _span(f"attempt {record.source}", _attributes(record), origin)


def handler(record: Record, name: str) -> AbstractContextManager[Span]:
    if not is_in_use():
        return _NO_SPAN
    return _span(f"handle {name}", {**_attributes(record), "webhooks.handler": name})


def traceparent() -> str | None:
    """The present span's IDs in the W3C's format, with no trace state and no baggage."""
    if not is_in_use():
        return None
    from opentelemetry import trace

    ids = trace.get_current_span().get_span_context()
    if not ids.is_valid:
        return None
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"


def carried() -> Callable[[], AbstractContextManager[object]]:
    """Returns a way for another thread to go on under this thread's present span."""
    if not is_in_use():
        return nullcontext
    from opentelemetry import context

    present = context.get_current()

    @contextmanager
    def enter() -> Iterator[None]:
        token = context.attach(present)
        try:
            yield
        finally:
            context.detach(token)

    return enter


def _attributes(record: Record) -> dict[str, str | int]:
    return {**names_of(record), "webhooks.attempt": record.attempts}


@cache
def _tracer() -> "trace.Tracer":
    from opentelemetry import trace

    return trace.get_tracer("webhooks")


@contextmanager
def _span(name: str, attributes: dict[str, str | int], link: str | None = None) -> Iterator[Span]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    links = []
    if link:
        linked = TraceContextTextMapPropagator().extract({"traceparent": link})
        links.append(trace.Link(trace.get_current_span(linked).get_span_context()))
    started = _tracer().start_span(name, attributes=attributes, links=links)
    span = Span(started)
    try:
        with trace.use_span(started, record_exception=False, set_status_on_exception=False):
            yield span
    except BaseException as error:
        span.end(error=error)
        raise
    span.end()
