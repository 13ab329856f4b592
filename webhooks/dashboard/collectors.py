"""The Prometheus metrics. Every label's value comes from the app's code, none from a request."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from blinker import Signal
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.registry import Collector

from .. import signals
from ..model.events import Event
from ..model.logs import log
from ..model.records import UNFINISHED, WAITING, Selection, State, now
from ..model.refusals import Cause
from ..operations import traffic
from ..runtime import Runtime
from ..store import counts, search
from ..store.database import DATABASE_ERRORS
from ..store.dialects import describe

_REFUSALS = {
    400: "invalid",
    401: "unauthorized",
    411: "invalid",
    413: "too_large",
    500: "error",
    503: "unavailable",
}

DELIVERIES = Counter("webhooks_deliveries", "Requests from providers.", ["source", "outcome"])
DUPLICATES = Counter("webhooks_duplicates", "Copies of stored events.", ["source"])
ATTEMPTS = Counter("webhooks_attempts", "Attempts at events.", ["source", "outcome"])
HANDLER_TIME = Histogram(
    "webhooks_handler_seconds", "A handler's run, with its commit.", ["source", "handler"]
)


def _answered(app: object, source: str, outcome: str) -> None:
    DELIVERIES.labels(source, outcome).inc()


def _refused(app: object, source: str, status: int, **extra: Any) -> None:
    DELIVERIES.labels(source, _REFUSALS[status]).inc()


def _duplicate(app: object, event: Event, **extra: Any) -> None:
    DUPLICATES.labels(event.source).inc()


def _attempted(
    outcome: str, app: object, event: Event, seconds: Mapping[str, float], **_: Any
) -> None:
    ATTEMPTS.labels(event.source, outcome).inc()
    for handler, length in seconds.items():
        HANDLER_TIME.labels(event.source, handler).observe(length)


_RECEIVERS: list[tuple[Signal, Callable[..., None]]] = [
    (signals.delivery_answered, _answered),
    (signals.delivery_refused, _refused),
    (signals.duplicate_received, _duplicate),
    (signals.event_done, partial(_attempted, "done")),
    (signals.event_failed, partial(_attempted, "failed")),
    (signals.event_dead, partial(_attempted, "dead")),
]


def listen_to(app: object) -> None:
    for signal, receiver in _RECEIVERS:
        signal.connect(receiver, app)


class Backlog(Collector):
    """Read from the database at each scrape, so it is the same from every worker."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[GaugeMetricFamily]:
        size = GaugeMetricFamily(
            "webhooks_backlog_events",
            "Unfinished events and conflicts.",
            labels=["source", "state"],
        )
        age = GaugeMetricFamily(
            "webhooks_backlog_age_seconds",
            "Of the oldest pending or failed event.",
            labels=["source"],
        )
        database, sources = self._runtime.database, list(self._runtime.sources)
        try:
            with database.reading() as connection:
                numbers = counts.by_state(connection, sources, (*UNFINISHED, State.CONFLICT))
            for source in sources:
                oldest = search.oldest(database, Selection(sources=(source,), states=WAITING))
                age.add_metric(
                    [source], (now() - oldest.received_at).total_seconds() if oldest else 0
                )
        except DATABASE_ERRORS as error:
            # The counters matter most during an outage, so the scrape goes on.
            log.error("The backlog cannot be measured: %s", describe(error))
            return
        for (source, state), count in numbers.items():
            size.add_metric([source, state.value], count)
        yield from (size, age)


class Traffic(Collector):
    """Refusals and silence, from the database as well."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            flows = traffic.of(self._runtime.tally, list(self._runtime.sources))
        except DATABASE_ERRORS as error:
            log.error("Refusals and silence cannot be measured: %s", describe(error))
            return
        refusals = GaugeMetricFamily(
            "webhooks_recent_refusals", "In the last day.", labels=["source", "cause"]
        )
        kept, last, refusing, silent = (
            GaugeMetricFamily(f"webhooks_{name}", meaning, labels=["source"])
            for name, meaning in (
                ("kept_refusals", "Requests that wait for replay --refused."),
                ("last_delivery_timestamp_seconds", "Of the last accepted delivery."),
                ("source_refusing", "1 if signed-looking requests are refused and none accepted."),
                ("source_silent", "1 if there was no delivery for longer than expect_every."),
            )
        )
        for flow in flows:
            for cause in Cause:
                refusals.add_metric([flow.source, cause.value], flow.refusals[cause])
            kept.add_metric([flow.source], flow.kept)
            refusing.add_metric([flow.source], flow.is_refusing)
            silent.add_metric([flow.source], flow.is_silent)
            if flow.last_delivery_at:
                last.add_metric([flow.source], flow.last_delivery_at.timestamp())
        yield from (refusals, kept, last, refusing, silent)


def exposition(runtime: Runtime, *, across_processes: bool) -> tuple[bytes, str]:
    registry = CollectorRegistry()
    if across_processes:
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    else:
        registry.register(REGISTRY)
    registry.register(Backlog(runtime))
    registry.register(Traffic(runtime))
    return generate_latest(registry), CONTENT_TYPE_LATEST
