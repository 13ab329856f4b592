"""Taking in verified events: store them, tell duplicates from conflicts, run what is new."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from .arrivals import Arrival
from .dispatch import Dispatcher, Result
from .errors import InProgress, Unavailable
from .logs import fields, log, log_event
from .plans import REDELIVERY
from .records import FINISHED, Glance, Outcome, Record, State
from .store import journal
from .store.link import Link


class Verdict(IntEnum):
    """What to tell the sender. A batch gets the highest of its events' verdicts."""

    DUPLICATE = 0
    ACCEPTED = 1
    CONFLICT = 2
    BUSY = 3
    NOT_YET = 4
    FAILED = 5


class Receipt(NamedTuple):
    verdict: Verdict
    #: ``None`` for a conflict, and while someone else has the event.
    state: State | None = None
    retry_after: float | None = None
    result: Result | None = None


@dataclass(frozen=True)
class Inbox:
    dispatcher: Dispatcher

    def receive(self, arrivals: Sequence[Arrival]) -> list[Receipt]:
        """A receipt for each. What it calls accepted or duplicate has been durably committed."""
        if len(arrivals) != 1:
            return self._receive_batch(arrivals)
        arrival, database = arrivals[0], self.dispatcher.database
        if not arrival.channel.accept:
            with database.connect() as link:
                return [self._receive_one(link, arrival, None)]
        # `accept` may query the database, so it runs while we hold no connection.
        with database.connect() as link:
            if seen := journal.glance(link, arrival.key):
                return [self._receive_again(link, arrival, seen)]
        record = arrival.first_record()
        with database.connect() as link:
            return [self._receive_one(link, arrival, record)]

    def _receive_one(self, link: Link, arrival: Arrival, record: Record | None) -> Receipt:
        seen = None if record else journal.glance(link, arrival.key)
        if seen is None:
            try:
                if receipt := self._first_sight(link, arrival, record or arrival.first_record()):
                    return receipt
            except InProgress:
                return self._busy(link, arrival)
            seen = _stored(journal.glance(link, arrival.key))
        return self._receive_again(link, arrival, seen)

    def _first_sight(self, link: Link, arrival: Arrival, record: Record) -> Receipt | None:
        """``None`` if another delivery stored it first."""
        if record.state is State.PENDING:
            result = self.dispatcher.first_attempt(link, arrival.channel, record)
            return _receipt(result) if result else None
        if not journal.add(link, record):
            return None
        _log_unrun(record)
        return Receipt(Verdict.ACCEPTED, record.state)

    def _receive_again(self, link: Link, arrival: Arrival, seen: Glance) -> Receipt:
        return self._conflict(link, arrival, seen) or self._resume(link, arrival, seen.state)

    def _receive_batch(self, arrivals: Sequence[Arrival]) -> list[Receipt]:
        if not arrivals:
            return []
        dispatcher = self.dispatcher
        keys = [arrival.key for arrival in arrivals]
        with dispatcher.database.connect() as link:
            seen = journal.glances(link, keys)
        new: dict[str, Record] = {}
        for arrival in arrivals:
            if arrival.key not in seen and arrival.key not in new:
                record = new[arrival.key] = arrival.first_record()
                if record.state is State.PENDING:
                    record.due_at = dispatcher.rescue_time()
        with dispatcher.database.connect() as link:
            if new:
                journal.add_all(link, list(new.values()))
                seen |= journal.glances(link, list(new))
            conflicts = [self._conflict(link, it, _stored(seen.get(it.key))) for it in arrivals]
        settled: dict[str, Receipt] = {}
        for arrival, conflict in zip(arrivals, conflicts, strict=True):
            if not conflict and arrival.key not in settled:
                state = seen[arrival.key].state
                settled[arrival.key] = self._settle(arrival, state, new.get(arrival.key))
        receipts, told = [], set()
        for key, conflict in zip(keys, conflicts, strict=True):
            receipts.append(conflict or (_repeated(settled[key]) if key in told else settled[key]))
            if not conflict:
                told.add(key)
        return receipts

    def _settle(self, arrival: Arrival, state: State, new: Record | None) -> Receipt:
        """One event of a stored batch."""
        if new and new.state is not State.PENDING:
            _log_unrun(new)
            return Receipt(Verdict.ACCEPTED, state)
        if _needs_nothing(arrival, state):
            return _duplicate(arrival, state)
        with self.dispatcher.event_context(), self.dispatcher.database.connect() as link:
            return self._resume(link, arrival, state)

    def _conflict(self, link: Link, arrival: Arrival, seen: Glance) -> Receipt | None:
        if seen.digest == arrival.digest or _provider_sees_no_difference(link, arrival):
            return None
        record = arrival.conflict_record()
        journal.add(link, record)
        detail = "arrived again with different content, which is kept as a conflict"
        log_event(logging.ERROR, record, "conflict", detail)
        return Receipt(Verdict.CONFLICT)

    def _resume(self, link: Link, arrival: Arrival, state: State) -> Receipt:
        """An event that is stored already, and may have handlers left to run."""
        if _needs_nothing(arrival, state):
            return _duplicate(arrival, state)
        content = arrival.record().content if state is State.IGNORED else None
        try:
            result = self.dispatcher.attempt(
                link, arrival.channel, arrival.key, REDELIVERY, content
            )
        except InProgress:
            return self._busy(link, arrival)
        if result is None:
            raise Unavailable("the event was pruned while it was being delivered")
        if not result.ran and result.record.state in FINISHED:
            return _duplicate(arrival, result.record.state)
        return _receipt(result)

    def _busy(self, link: Link, arrival: Arrival) -> Receipt:
        seen = journal.glance(link, arrival.key)
        if seen and (conflict := self._conflict(link, arrival, seen)):
            return conflict
        if seen and _needs_nothing(arrival, seen.state):
            return _duplicate(arrival, seen.state)
        return Receipt(Verdict.BUSY)


def _needs_nothing(arrival: Arrival, state: State) -> bool:
    if state is State.IGNORED:
        return not arrival.channel.matching(arrival.parsed.type)
    return state in FINISHED or arrival.defect is not None


def _provider_sees_no_difference(link: Link, arrival: Arrival) -> bool:
    first = journal.load(link, arrival.key)
    if not (first and first.content and first.type == arrival.parsed.type):
        return False
    provider = arrival.channel.provider
    return provider._same_content(json.loads(first.content.payload), arrival.parsed.payload)


def _stored(seen: Glance | None) -> Glance:
    if seen is None:
        raise Unavailable("the event was pruned while it was being delivered")
    return seen


def _duplicate(arrival: Arrival, state: State) -> Receipt:
    if log.isEnabledFor(logging.INFO):
        source, event_id = arrival.channel.name, arrival.parsed.id
        extra = fields(source, "duplicate", event_id)
        log.info("%s event %r: duplicate", source, event_id, extra=extra)
    return Receipt(Verdict.DUPLICATE, state)


def _repeated(first: Receipt) -> Receipt:
    """For an event that stands twice in one batch."""
    return Receipt(Verdict.DUPLICATE, first.state) if first.verdict is Verdict.ACCEPTED else first


def _receipt(result: Result) -> Receipt:
    state = result.record.state
    if result.raised(Outcome.FAILED):
        return Receipt(Verdict.FAILED, state, result=result)
    if result.raised(Outcome.RETRY):
        return Receipt(Verdict.NOT_YET, state, result.retry_after, result)
    return Receipt(Verdict.ACCEPTED, state, result=result)


def _log_unrun(record: Record) -> None:
    level = logging.ERROR if record.defect else logging.INFO
    log_event(level, record, record.state.value, record.defect or "")
