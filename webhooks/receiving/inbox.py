"""Taking in verified events: store them, tell duplicates from conflicts, run what is new."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

from ..errors import InProgress, Unavailable
from ..model.logs import fields, log
from ..model.records import FINISHED, UNFINISHED, WAITING, Glance, Outcome, Record, State, now
from ..running.dispatch import Dispatcher
from ..running.plans import REDELIVERY
from ..running.transitions import Result
from ..store import events
from ..store.connection import Connection
from .arrivals import Arrival
from .former_ids import under_stored_ids

_VANISHED = "the event was pruned while it was being delivered"


class Verdict(IntEnum):
    """What to tell the sender. A batch gets the highest of its events' verdicts."""

    DUPLICATE = 0
    ACCEPTED = 1
    CONFLICT = 2
    BUSY = 3
    NOT_YET = 4
    NOT_QUEUED = 5
    FAILED = 6


class Receipt(NamedTuple):
    verdict: Verdict
    #: ``None`` for a conflict, and while someone else has the event.
    state: State | None = None
    retry_after: float | None = None


class Admission(NamedTuple):
    """How one event of a batch stands once the batch is stored."""

    state: State
    is_new: bool
    is_conflict: bool


@dataclass(frozen=True)
class Inbox:
    dispatcher: Dispatcher

    def receive(self, arrivals: Sequence[Arrival]) -> list[Receipt]:
        """A receipt for each. What it calls accepted or duplicate has been durably committed."""
        if not arrivals:
            return []
        arrivals = under_stored_ids(self.dispatcher.database, arrivals)
        if len(arrivals) == 1:
            receipts = [self._receive_one(arrivals[0])]
        else:
            receipts = self._receive_batch(arrivals)
        for arrival, receipt in zip(arrivals, receipts, strict=True):
            if receipt.verdict is Verdict.DUPLICATE:
                self.dispatcher.notifier.duplicate(
                    arrival.source, arrival.parsed.id, arrival.record
                )
        return _enqueue(arrivals, receipts)

    def admit(self, arrivals: Sequence[Arrival]) -> list[Admission]:
        """Store what is new in one commit, and keep conflicts. Runs no handler."""
        database, settings = self.dispatcher.database, self.dispatcher.settings
        with database.connect() as connection:
            seen = events.glances(connection, [arrival.key for arrival in arrivals])
        new: dict[str, Record] = {}
        head_start = now() + settings.wait_after(1)
        for arrival in arrivals:
            if arrival.key not in seen and arrival.key not in new:
                record = new[arrival.key] = arrival.first_record()
                if record.due_at and not arrival.source.defer:
                    # The caller is about to run it. A worker steps in only if it does not.
                    record.due_at = head_start + timedelta(microseconds=len(new))
        admissions = []
        with database.connect() as connection:
            if new:
                events.add_all(connection, list(new.values()))
                seen |= events.glances(connection, list(new))
            for arrival in arrivals:
                found = _stored(seen.get(arrival.key))
                is_conflict = self._keep_if_conflict(connection, arrival, found)
                ours = None if is_conflict else new.pop(arrival.key, None)
                if ours:
                    self.dispatcher.notifier.stored(connection, arrival.source, ours)
                admissions.append(Admission(found.state, ours is not None, is_conflict))
        return admissions

    def _receive_one(self, arrival: Arrival) -> Receipt:
        database = self.dispatcher.database
        with database.connect() as connection:
            if seen := events.glance(connection, arrival.key):
                return self._receive_again(connection, arrival, seen)
            if not arrival.source.accept:
                return self._first_sight(connection, arrival, arrival.first_record())
        # `accept` may query the database, so it runs while we hold no connection.
        record = arrival.first_record()
        with database.connect() as connection:
            return self._first_sight(connection, arrival, record)

    def _first_sight(self, connection: Connection, arrival: Arrival, record: Record) -> Receipt:
        if record.state is State.PENDING and not arrival.source.defer:
            try:
                if result := self.dispatcher.first_attempt(connection, arrival.source, record):
                    return _receipt(result)
            except InProgress:
                return self._busy(connection, arrival)
        elif events.add(connection, record):
            self.dispatcher.notifier.stored(connection, arrival.source, record)
            return Receipt(Verdict.ACCEPTED, record.state)
        # Another delivery stored it first.
        return self._receive_again(
            connection, arrival, _stored(events.glance(connection, arrival.key))
        )

    def _receive_again(self, connection: Connection, arrival: Arrival, seen: Glance) -> Receipt:
        if self._keep_if_conflict(connection, arrival, seen):
            return Receipt(Verdict.CONFLICT)
        return _without_running(arrival, seen.state) or self._resume(
            connection, arrival, seen.state
        )

    def _receive_batch(self, arrivals: Sequence[Arrival]) -> list[Receipt]:
        receipts: list[Receipt] = []
        first_receipts: dict[str, Receipt] = {}
        for arrival, admission in zip(arrivals, self.admit(arrivals), strict=True):
            if admission.is_conflict:
                receipts.append(Receipt(Verdict.CONFLICT))
            elif arrival.key in first_receipts:
                first = first_receipts[arrival.key]
                receipts.append(first._replace(verdict=Verdict.DUPLICATE))
            else:
                receipts.append(self._settle(arrival, admission))
                first_receipts[arrival.key] = receipts[-1]
        return receipts

    def _settle(self, arrival: Arrival, admission: Admission) -> Receipt:
        """One event of a stored batch."""
        state = admission.state
        if admission.is_new and (state is not State.PENDING or arrival.source.defer):
            return Receipt(Verdict.ACCEPTED, state)
        if receipt := _without_running(arrival, state):
            return receipt
        with self.dispatcher.database.connect() as connection:
            return self._resume(connection, arrival, state)

    def _keep_if_conflict(self, connection: Connection, arrival: Arrival, seen: Glance) -> bool:
        if seen.digest == arrival.digest or provider_sees_no_difference(connection, arrival):
            return False
        record = arrival.conflict_record()
        events.add(connection, record)
        self.dispatcher.notifier.conflict(connection, arrival.source, record)
        return True

    def _resume(self, connection: Connection, arrival: Arrival, state: State) -> Receipt:
        """An event that is stored already, and may have handlers left to run."""
        source, key = arrival.source, arrival.key
        content = arrival.record().content if state is State.IGNORED else None
        try:
            if source.defer:
                result = self.dispatcher.requeue(connection, source, key, content)
            else:
                result = self.dispatcher.attempt(connection, source, key, REDELIVERY, content)
        except InProgress:
            return self._busy(connection, arrival)
        if result is None:
            raise Unavailable(_VANISHED)
        if not result.ran and result.record.state in FINISHED:
            return Receipt(Verdict.DUPLICATE, result.record.state)
        return _receipt(result)

    def _busy(self, connection: Connection, arrival: Arrival) -> Receipt:
        seen = events.glance(connection, arrival.key)
        if seen and self._keep_if_conflict(connection, arrival, seen):
            return Receipt(Verdict.CONFLICT)
        return (seen and _without_running(arrival, seen.state)) or Receipt(Verdict.BUSY)


def _without_running(arrival: Arrival, state: State) -> Receipt | None:
    """The receipt for a known event, if its state alone settles it."""
    if state is State.IGNORED and arrival.source.matching(arrival.parsed.type):
        return None
    if state in FINISHED or arrival.defect or (state in WAITING and arrival.source.defer):
        return Receipt(Verdict.DUPLICATE, state)
    return None


def _enqueue(arrivals: Sequence[Arrival], receipts: list[Receipt]) -> list[Receipt]:
    """Hand unfinished events to the source's task queue. Their rows are committed by now."""
    defer = arrivals[0].source.defer
    if not callable(defer):
        return receipts
    pairs = zip(arrivals, receipts, strict=True)
    unfinished = {it.key: it for it, got in pairs if got.state in UNFINISHED and not it.defect}
    for key, arrival in unfinished.items():
        try:
            defer(key)
        except Exception:
            source, event_id = arrival.source.name, arrival.parsed.id
            extra = fields(source, "not queued", event_id)
            log.exception("%s event %r: the defer function raised", source, event_id, extra=extra)
            return [*receipts, Receipt(Verdict.NOT_QUEUED)]
    return receipts


def provider_sees_no_difference(connection: Connection, arrival: Arrival) -> bool:
    first = events.load(connection, arrival.key)
    if not (first and first.content and first.type == arrival.parsed.type):
        return False
    provider = arrival.source.provider
    return provider.has_equivalent_content(
        json.loads(first.content.payload), arrival.parsed.payload
    )


def _stored(seen: Glance | None) -> Glance:
    if seen is None:
        raise Unavailable(_VANISHED)
    return seen


def _receipt(result: Result) -> Receipt:
    state = result.record.state
    if result.raised(Outcome.FAILED):
        return Receipt(Verdict.FAILED, state)
    if result.raised(Outcome.RETRY):
        return Receipt(Verdict.NOT_YET, state, result.retry_after)
    return Receipt(Verdict.ACCEPTED, state)
