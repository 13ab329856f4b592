"""Running an event's handlers. Deliveries, workers, replays and the dashboard all come here."""

import inspect
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from .channel import Channel
from .errors import Retry, Unavailable
from .failures import MissingHandler, ProcessDied, failure_of, outcome_of, summary
from .logs import log_event
from .plans import Plan
from .records import WAITING, Content, Outcome, Record, State, now
from .settings import Settings
from .store import journal
from .store.database import Database
from .store.link import Link
from .store.transaction import Transaction, users_transaction

_REPLAYS_KEPT = 20
# Where locks end with a commit, an attempt holds none between being counted and its first
# handler. Others stay out for this long after it starts, or each would count an attempt.
_HEAD_START = timedelta(seconds=0.1)


@dataclass
class Result:
    """What an attempt came to."""

    record: Record
    ran: list[str] = field(default_factory=list)
    errors: dict[str, Exception] = field(default_factory=dict)

    def raised(self, outcome: Outcome) -> list[Exception]:
        return [error for error in self.errors.values() if outcome_of(error) is outcome]

    @property
    def retry_after(self) -> float | None:
        """The longest wait that a handler asked for."""
        waits = [error.after for error in self.errors.values() if isinstance(error, Retry)]
        return max((wait for wait in waits if wait is not None), default=None)


@dataclass(frozen=True)
class Dispatcher:
    database: Database
    settings: Settings
    #: Gives one event the context in which its handlers expect to run.
    event_context: Callable[[], AbstractContextManager[object]]

    def process(self, channel: Channel, key: str, plan: Plan) -> Result | None:
        """One attempt at a stored event, on a connection of its own."""
        with self.event_context(), self.database.connect() as link:
            return self.attempt(link, channel, key, plan)

    def first_attempt(self, link: Link, channel: Channel, record: Record) -> Result | None:
        """Store a new event and run it, the insert counting the attempt. ``None`` if not new."""
        with link.lock(record.key):
            self._open(record)
            # Nothing is acknowledged until a later commit, whose flush covers this one.
            if not journal.add(link, record, durable=False):
                return None
            return self._run(link, channel, record, list(record.handlers))

    def attempt(
        self, link: Link, channel: Channel, key: str, plan: Plan, content: Content | None = None
    ) -> Result | None:
        """Run what ``plan`` calls for. ``None`` if there is no such event.

        ``content`` stands in for a pruned payload. Raises :class:`InProgress`.
        """
        with link.lock(key):
            record = self._load(link, key, plan)
            if record is None:
                return None
            if plan.covers(record) and self._keeps_crashing(record):
                self._bury(link, record)
            names = plan.handlers(channel, record)
            if not names or not (record.content or content):
                return Result(record)
            restored = None if record.content else content
            record.content, record.pruned = record.content or content, False
            self._reopen(record, names, plan)
            with link.transaction(durable=False):
                journal.claim(link, record)
                journal.save(link, record, restored)
            return self._run(link, channel, record, names)

    def rescue_time(self) -> datetime:
        """When a worker may take over an event that a request has stored and means to run."""
        return now() + self.settings.wait_after(1)

    def _load(self, link: Link, key: str, plan: Plan) -> Record | None:
        record = journal.load(link, key)
        if link.dialect.locks_end_with_commit and record and record.started_at:
            left = min(record.started_at + _HEAD_START - now(), _HEAD_START)
            if plan.covers(record) and left > timedelta():
                time.sleep(left.total_seconds())
                return journal.load(link, key)
        return record

    def _open(self, record: Record) -> None:
        """Count an attempt, and say when to try again should it never end."""
        record.attempts += 1
        record.started_at = now()
        if record.state in WAITING:
            record.due_at = record.started_at + self.settings.wait_after(record.attempts)

    def _reopen(self, record: Record, names: list[str], plan: Plan) -> None:
        if record.state is State.IGNORED or (record.state is State.DISCARDED and not plan.handler):
            record.state = State.PENDING
        record.handlers |= {name: Outcome.PENDING for name in names if name not in record.handlers}
        if plan.replay:
            entry = {"at": now().isoformat(), "via": plan.replay, "force": plan.force}
            record.replays = [*record.replays, {**entry, "handlers": names}][-_REPLAYS_KEPT:]
        self._open(record)

    def _keeps_crashing(self, record: Record) -> bool:
        crashed = record.started_at is not None and record.state in WAITING
        return crashed and record.attempts >= self.settings.max_attempts

    def _bury(self, link: Link, record: Record) -> None:
        error = ProcessDied("the last attempt never ended: its process or connection was lost")
        unsettled = [name for name, outcome in record.handlers.items() if not outcome.settled]
        errors: dict[str, Exception] = dict.fromkeys(unsettled[:1], error)
        record.state, record.started_at, record.due_at = State.DEAD, None, None
        with link.transaction():
            journal.claim(link, record)
            journal.save(link, record)
            for name in errors:
                journal.set_failure(link, record.key, failure_of(name, error))
        self._report(link, Result(replace(record), errors=errors))

    def _run(self, link: Link, channel: Channel, record: Record, names: list[str]) -> Result:
        result = Result(record)
        for name in names:
            result.ran.append(name)
            last = name == names[-1]
            try:
                result.record = self._succeed(link, channel, result, name, last)
            except journal.Superseded:
                raise
            except Unavailable as error:
                log_event(logging.ERROR, record, "unavailable", f"{name} was cut off", error)
                raise
            except Exception as error:
                result.errors[name] = error
                _log_error(record, name, error)
                result.record = self._fail(link, result, name, last)
        self._report(link, result)
        return result

    def _succeed(
        self, link: Link, channel: Channel, result: Result, name: str, last: bool
    ) -> Record:
        """Commit a handler's writes together with the record of its success."""
        with users_transaction(self.database, link) as transaction:
            journal.claim(link, result.record)
            outcome = self._call(transaction, channel, result.record, name)
            after = self._advance(result, name, outcome, last)
            journal.save(link, after)
            if after.attempts > 1:
                journal.clear_failure(link, after.key, name)
        return after

    def _fail(self, link: Link, result: Result, name: str, last: bool) -> Record:
        error = result.errors[name]
        after = self._advance(result, name, outcome_of(error), last)
        with link.transaction():
            journal.claim(link, after)
            journal.save(link, after)
            journal.set_failure(link, after.key, failure_of(name, error))
        return after

    def _call(
        self, transaction: Transaction, channel: Channel, record: Record, name: str
    ) -> Outcome:
        handler = channel.handlers.by_name.get(name)
        if handler is None:
            raise MissingHandler(
                f"this process has no handler named {name!r}. Import its module, or keep the old "
                "name with name=; if it is gone for good, discard the event."
            )
        returned = handler.function(channel.event(record))
        if inspect.isawaitable(returned) or inspect.isasyncgen(returned):
            getattr(returned, "close", lambda: None)()
            raise TypeError(f"handler {name!r} returned an awaitable, whose work has not run")
        if inspect.isgenerator(returned):
            raise TypeError(f"handler {name!r} returned a generator, whose work has not run")
        transaction.keep_session()
        return Outcome.SUCCEEDED

    def _advance(self, result: Result, name: str, outcome: Outcome, last: bool) -> Record:
        """The record as it will be if this commits."""
        record = replace(result.record, handlers=dict(result.record.handlers))
        if not record.handlers[name].settled or outcome is Outcome.SUCCEEDED:
            record.handlers[name] = outcome
        if last:
            record.started_at = record.due_at = None
            if record.state not in (State.DONE, State.DISCARDED):
                self._conclude(record, result)
        return record

    def _conclude(self, record: Record, result: Result) -> None:
        outcomes = set(record.handlers.values())
        if not outcomes & {Outcome.FAILED, Outcome.RETRY, Outcome.PENDING}:
            record.state = State.DEAD if Outcome.GAVE_UP in outcomes else State.DONE
        elif record.attempts >= self.settings.max_attempts:
            record.state = State.DEAD
        else:
            failed = outcomes & {Outcome.FAILED, Outcome.RETRY}
            record.state = State.FAILED if failed else State.PENDING
            wait = self.settings.wait_after(record.attempts)
            if result.retry_after is not None and not result.raised(Outcome.FAILED):
                wait = timedelta(seconds=result.retry_after)
            record.due_at = now() + wait

    def _report(self, link: Link, result: Result) -> None:
        record = result.record
        level = logging.ERROR if record.state is State.DEAD else logging.INFO
        log_event(level, record, record.state.value, f"{record.state} (attempt {record.attempts})")


def _log_error(record: Record, name: str, error: Exception) -> None:
    outcome = outcome_of(error)
    if outcome is Outcome.FAILED:
        log_event(logging.ERROR, record, outcome.value, f"{name} raised {summary(error)}", error)
    else:
        log_event(logging.WARNING, record, outcome.value, f"{name} raised {summary(error)}")
