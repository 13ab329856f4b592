"""Fetching a source's events from its provider, and taking in those that never arrived."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from ..backfill.base import EventList
from ..errors import CallbackFailed, NotAnEvent
from ..model.events import event_key
from ..model.records import Origin, Record, State, now
from ..model.text import absolute, wildcard
from ..model.verdicts import Report, Verdict
from ..providers.kit.base import Delivery
from ..receiving.arrivals import Arrival, arrivals_in
from ..receiving.former_ids import under_stored_ids
from ..receiving.inbox import Inbox
from ..running.failures import summary
from ..running.plans import TASK
from ..running.source import SourceConfig
from ..store import backfills, events, removal
from ..store.timeline import Timeline
from .listing import reach_of, requests_in
from .replay import replay_each
from .signer import composed

_EVENTS_A_COMMIT = 200
_BYTES_A_COMMIT = 4_000_000
# A worker takes over a stored event that has not run within about a second, which would spoil
# the order. So each commit stores only as many events as can run well within that time.
_SECONDS_A_COMMIT = 0.2
_MICROSECOND = timedelta(microseconds=1)


class Unusable(NamedTuple):
    """A listed event that can be given no key, and so is neither stored nor run."""

    at: datetime
    reason: str


class _Candidate(NamedTuple):
    arrival: Arrival
    #: The earliest time at which it is known to have existed.
    at: datetime


class _Fetched(NamedTuple):
    """A listed entry while it waits in the temporary file."""

    at: datetime
    size: int
    #: They have their keys already, because the file may hold only redacted payloads.
    arrivals: list[Arrival]


def history_ends(inbox: Inbox, source: str) -> datetime | None:
    """An unknown event from before this time may have been handled already.

    It is ``None`` until the first delivery. Until then, that is true of an event of any age.
    """
    with inbox.database.reading() as connection:
        progress = backfills.progress_of(connection, source)
        horizon = removal.horizons_of(connection).get(source)
    if progress and horizon:
        return max(progress.first_delivery_at, horizon + _MICROSECOND)
    return progress.first_delivery_at if progress else None


@dataclass
class Backfill:
    """One pass over one source's list. In a ``with`` block, :meth:`fetch` and then :meth:`take`."""

    inbox: Inbox
    source: SourceConfig
    since: datetime
    until: datetime
    #: Patterns that narrow the types which the handlers match.
    types: Sequence[str] = ()
    #: Also take events that may have been handled already.
    force: bool = False
    dry_run: bool = False
    #: Store the events as due, and run none.
    leave_to_worker: bool = False

    def __post_init__(self) -> None:
        reach = reach_of(self.source)
        self.is_beyond_reach = reach is not None and self.since < now() - reach
        if reach and self.is_beyond_reach:
            self.since = now() - reach
        #: How many events this pass has fetched and wanted, and how many of those it has stored.
        self.fetched = self.recovered = 0
        self._received_at = now()

    def __enter__(self) -> Self:
        self._timeline = Timeline[_Fetched | Unusable]()
        return self

    def __exit__(self, *error: object) -> None:
        self._timeline.close()

    def fetch(self) -> Iterator[None]:
        """Read the whole list, yielding after each entry. Raises :class:`ListingFailed`."""
        if self.since > self.until:
            return
        source = replace(self.source, tenant=None)  # only wanted events need a tenant
        for filed_at, delivery in requests_in(source, self.since, self.until, self._needs_body):
            try:
                items = list(self._wanted_in(source, filed_at, delivery))
            except NotAnEvent:
                items = [(filed_at or self.since, delivery)]  # `take` reports it
            self._timeline.add_batch((at, self._fetched(at, it)) for at, it in items)
            self.fetched += len(items)
            yield

    def take(self) -> Iterator[Report | Unusable]:
        """Store and run what was fetched, oldest first."""
        waiting: list[_Candidate] = []
        size, most = 0, 1
        is_vendors = isinstance(self.source.backfill, EventList)
        for entry in self._timeline.oldest_first(listed_newest_first=is_vendors):
            if isinstance(entry, Unusable):
                yield entry
                continue
            waiting += self._candidates(entry.at, entry.arrivals)
            size += entry.size
            if len(waiting) >= most or size > _BYTES_A_COMMIT:
                began = time.monotonic()
                yield from self._take(waiting)
                is_quick = time.monotonic() - began < _SECONDS_A_COMMIT
                most = min(most * 2, _EVENTS_A_COMMIT) if is_quick else max(most // 2, 1)
                waiting, size = [], 0
        yield from self._take(waiting)

    def _takes_type(self, event_type: str) -> bool:
        source = self.source
        if self.types and not any(wildcard(it).match(event_type) for it in self.types):
            return False
        if source.reply_to(event_type):
            return False  # its handlers wait for its reply, which only a delivery runs
        # A process that only defers may not have imported any handlers.
        return bool(source.matching(event_type) or (source.defer and not source.handlers.by_name))

    def _wanted_in(
        self, source: SourceConfig, filed_at: datetime | None, delivery: Delivery
    ) -> Iterator[tuple[datetime, Delivery]]:
        """A request of its own for each event, since a batch's events may be far apart in time."""
        found = arrivals_in(source, delivery, None)
        for each in found:
            if each.defect or self._takes_type(each.parsed.type):
                is_alone = len(found) == 1
                alone = delivery if is_alone else composed(source.provider, each.parsed.payload)
                yield filed_at or each.parsed.occurred_at or self.since, alone

    def _needs_body(self, event_id: str, event_type: str) -> bool:
        if not self._takes_type(event_type):
            return False
        if self.source.tenant:
            return True
        with self.inbox.database.reading() as connection:
            return not events.glances(connection, [event_key(self.source.name, None, event_id)])

    def _fetched(self, at: datetime, delivery: Delivery) -> _Fetched | Unusable:
        try:
            found = under_stored_ids(self.inbox.database, arrivals_in(self.source, delivery, None))
            for each in found:
                if each.defect:
                    raise NotAnEvent(each.defect)
                each.record()  # refuses a payload that is nested too deeply to be saved
        except (NotAnEvent, CallbackFailed) as error:
            return _unusable(at, "a listed event", error)
        return _Fetched(at, len(delivery.body), [each.portable() for each in found])

    def _candidates(self, at: datetime, arrivals: list[Arrival]) -> list[_Candidate]:
        source = self.source
        if self.leave_to_worker and not source.defer:
            source = replace(source, defer=True)
        found = [replace(each, source=source) for each in arrivals]
        for each in found:
            # Workers and latest= go by the time of arrival, so no two may share one.
            self._received_at = max(now(), self._received_at + _MICROSECOND)
            each.origin, each.received_at = Origin.BACKFILL, self._received_at
        return [_Candidate(it, min(at, it.parsed.occurred_at or at)) for it in found]

    def _take(self, candidates: list[_Candidate]) -> Iterator[Report | Unusable]:
        if not candidates:
            return
        with self.inbox.database.reading() as connection:
            known = events.glances(connection, [each.arrival.key for each in candidates])
        # This is read after the keys. An ID that is pruned meanwhile is then known or too old.
        ends = history_ends(self.inbox, self.source.name)
        new: dict[str, Arrival] = {}
        for arrival, at in candidates:
            name = f"event {arrival.parsed.id!r}"
            try:
                if seen := known.get(arrival.key):
                    yield _duplicate(arrival, seen.state)
                elif arrival.key in new:
                    yield _duplicate(arrival, State.PENDING)
                elif not self.force and (ends is None or at < ends):
                    yield _too_old(arrival.record(), ends)
                elif self.source.tenant and arrival.tenant is None:
                    yield Unusable(at, f"{name} has no tenant, so its delivery could run again")
                else:
                    arrival.first_record()
                    new[arrival.key] = arrival
            except (NotAnEvent, CallbackFailed) as error:
                yield _unusable(at, name, error)
        if self.dry_run:
            yield from self._run([each.first_record() for each in new.values()])
        elif new:
            yield from self._store(list(new.values()))

    def _store(self, arrivals: list[Arrival]) -> Iterator[Report]:
        is_deferred = bool(arrivals[0].source.defer)
        receipts = (self.inbox.receive if is_deferred else self.inbox.admit)(arrivals)
        stored = []
        for arrival, receipt in zip(arrivals, receipts, strict=False):
            if receipt.verdict is Verdict.ACCEPTED:
                stored.append(arrival.first_record())
            else:
                yield _duplicate(arrival, receipt.state or State.PENDING)
        self.recovered += len(stored)
        if not is_deferred:
            yield from self._run(stored)
            return
        for record in stored:
            if record.state is not State.PENDING:
                yield from self._run([record])
            elif receipts[-1].verdict is Verdict.NOT_QUEUED:
                detail = "the defer function raised, so it may be left for `work`"
                yield Report(record, Verdict.NOT_QUEUED, detail)
            else:
                yield Report(record, Verdict.ACCEPTED, "deferred", list(record.handlers))

    def _run(self, records: list[Record]) -> Iterator[Report]:
        sources = {self.source.name: self.source}
        for report in replay_each(self.inbox.dispatcher, sources, records, TASK, self.dry_run):
            # An event that a worker or a delivery is running has been recovered all the same.
            is_busy = report.verdict is Verdict.BUSY
            yield replace(report, verdict=Verdict.ACCEPTED) if is_busy else report


def _duplicate(arrival: Arrival, state: State) -> Report:
    return Report(replace(arrival.record(), state=state), Verdict.SKIPPED, "stored already")


def _too_old(record: Record, ends: datetime | None) -> Report:
    cause = f"it is from before {absolute(ends)}" if ends else "the source has had no delivery"
    return Report(record, Verdict.TOO_OLD, f"{cause}, so it may have been handled; use --force")


def _unusable(at: datetime, name: str, error: Exception) -> Unusable:
    cause = f" {summary(error.__cause__ or error)}" if isinstance(error, CallbackFailed) else ""
    return Unusable(at, f"{name} cannot be taken: {error}{cause}")
