"""Replay and Discard, on the command line's path, and the notice that says what they did."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import takewhile

from flask import Blueprint, abort, request, url_for
from flask.typing import ResponseReturnValue

from ..model.events import event_key, is_key
from ..model.records import Record, Selection, State
from ..model.verdicts import Report
from ..operations import retention
from ..operations.replay import replay_each
from ..running.plans import replay_plan
from ..runtime import Runtime
from ..store import counts, events, search
from . import notices

# One request must end well within a server's timeout.
_SECONDS_A_PRESS = 10
_EVENTS_A_PRESS = 500


class Buttons:
    """The routes that change events."""

    def __init__(self, runtime: Callable[[], Runtime]) -> None:
        self._runtime = runtime

    def add_to(self, blueprint: Blueprint) -> None:
        for path, view in (
            ("/events/<key>/replay", self.replay),
            ("/events/<key>/discard", self.discard),
            ("/events/<key>/replay-alike", self.replay_alike),
        ):
            blueprint.add_url_rule(path, view_func=view, methods=["POST"])

    def replay(self, key: str) -> ResponseReturnValue:
        report = replay(self._runtime(), self._find(key) or abort(404))
        return notices.report(url_for(".event", key=key), tally([report]))

    def discard(self, key: str) -> ResponseReturnValue:
        record = self._find(key) or abort(404)
        results = tally(retention.discard(self._runtime().database, [record]))
        first = self._find(event_key(record.source, record.tenant, record.id))
        url = url_for(".event", key=first.key) if first else url_for(".overview")
        return notices.report(url, results)

    def replay_alike(self, key: str) -> ResponseReturnValue:
        """Replay every event whose handler failed with the same error as this event's."""
        runtime, record = self._runtime(), self._find(key) or abort(404)
        handler = request.form["handler"]
        with runtime.database.connect() as connection:
            failures = [it for it in events.failures_of(connection, key) if it.handler == handler]
        if not failures:  # it has succeeded since the page was shown
            return notices.report(url_for(".overview"), {"skipped": 1})
        cause = counts.Cause(record.source, handler, failures[0].cause)
        return notices.report(url_for(".overview"), replay_group(runtime, cause))

    def _find(self, key: str) -> Record | None:
        runtime = self._runtime()
        selection = Selection(sources=tuple(runtime.sources), keys=(key,), states=tuple(State))
        return search.oldest(runtime.database, selection) if is_key(key) else None


def tally(reports: Iterable[Report]) -> Counter[str]:
    return Counter(report.verdict.value for report in reports)


def replay(runtime: Runtime, record: Record) -> Report:
    (report,) = replay_each(runtime.dispatcher, runtime.sources, [record], replay_plan("dashboard"))
    return report


def replay_group(runtime: Runtime, cause: counts.Cause) -> Counter[str]:
    with runtime.database.connect() as link:
        keys = counts.keys_failing_with(link, cause, _EVENTS_A_PRESS + 1)
    if not keys:
        return Counter(ran=0)
    chosen = Selection(sources=(cause.source,), keys=tuple(keys[:_EVENTS_A_PRESS]))
    deadline = time.monotonic() + _SECONDS_A_PRESS
    records = takewhile(
        lambda _: time.monotonic() < deadline, search.find(runtime.database, chosen)
    )
    results = tally(replay(runtime, record) for record in records)
    return results + Counter(left=len(keys) - results.total())
