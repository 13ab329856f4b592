"""Replay and Discard, on the command line's path, and the notice that says what they did."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from ..model.records import Record, Selection
from ..model.text import counted
from ..model.verdicts import Report
from ..operations.replay import replay_each
from ..running.plans import replay_plan
from ..runtime import Runtime
from ..store import counts, search

# One request must end well within a server's timeout.
_SECONDS_A_PRESS = 10
_EVENTS_A_PRESS = 500

# A notice travels in the URL as counts alone, so no link can put words on the page.
_SENTENCES = {
    "ran": "{} replayed.",
    "failed": "{} failed again.",
    "busy": "{} left alone: someone else is running it right now.",
    "pruned": "{} could not run: the payload has been pruned.",
    "unreadable": "{} could not be read: an encryption key is missing, or the row was altered.",
    "skipped": "{} had nothing left to do.",
    "discarded": "{} discarded.",
    "cleared": "{} cleared of a conflict.",
    "left": "At least {} still to go: press Replay again, or use the command line.",
}
_TROUBLE = ("failed", "busy", "pruned", "unreadable", "left")


class Notice(NamedTuple):
    text: str
    is_trouble: bool


def notice(arguments: Mapping[str, str]) -> Notice | None:
    found = {
        result: int(count[:9])
        for result in _SENTENCES
        if (count := arguments.get(result, "")).isdecimal()
    }
    text = " ".join(_SENTENCES[result].format(counted(n, "event")) for result, n in found.items())
    return Notice(text, any(result in found for result in _TROUBLE)) if found else None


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
