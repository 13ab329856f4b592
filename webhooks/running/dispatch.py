"""Running an event's handlers. Deliveries, workers, replays and the dashboard all come here."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import timedelta

from ..errors import Unavailable
from ..model.logs import log_event
from ..model.records import WAITING, Content, Outcome, Record, State, now
from ..model.settings import Settings
from ..store import events
from ..store.connection import Connection
from ..store.database import Database
from . import transitions
from .failures import ProcessDied, failure_of, outcome_of, summary
from .invocation import invoke
from .notify import Notifier
from .plans import REDELIVERY, Plan
from .source import Source
from .transitions import Result

# Where locks end with a commit, an attempt holds none between being counted and its first
# handler. Others stay out for this long after it starts, or each would count an attempt.
_HEAD_START = timedelta(seconds=0.1)


@dataclass(frozen=True)
class Dispatcher:
    database: Database
    settings: Settings
    notifier: Notifier
    #: Gives one event the context in which its handlers expect to run.
    event_context: Callable[[], AbstractContextManager[object]]

    def process(
        self, source: Source, key: str, plan: Plan, content: Content | None = None
    ) -> Result | None:
        """:meth:`attempt`, in a context and on a connection of its own."""
        with self.event_context(), self.database.connect() as connection:
            return self.attempt(connection, source, key, plan, content)

    def first_attempt(
        self, connection: Connection, source: Source, record: Record
    ) -> Result | None:
        """Store a new event and run it, the insert counting the attempt. ``None`` if not new."""
        with connection.lock(record.key):
            transitions.open_attempt(record, self.settings)
            # Nothing is acknowledged until a later commit, whose flush covers this one.
            if not events.add(connection, record, durable=False):
                return None
            self.notifier.stored(connection, source, record)
            return self._run(connection, source, record, list(record.handlers))

    def attempt(
        self,
        connection: Connection,
        source: Source,
        key: str,
        plan: Plan,
        content: Content | None = None,
    ) -> Result | None:
        """Run what ``plan`` calls for. ``None`` if there is no such event.

        ``content`` stands in for a pruned payload. Raises :class:`InProgress`.
        """
        with connection.lock(key):
            record = self._load(connection, key, plan)
            if record is None:
                return None
            if not plan.covers(record):
                return Result(record, changed=False)
            if transitions.keeps_crashing(record, self.settings):
                buried = self._bury(connection, source, record)
                if not plan.covers(record):
                    return buried
            names = plan.handlers(source, record)
            if names and (record.content or content):
                transitions.reopen(record, names, plan)
                transitions.open_attempt(record, self.settings)
                with events.changing(connection, record, durable=False):
                    events.save(connection, record, content)
                return self._run(connection, source, record, names, plan.force)
            result = Result(record, changed=record.state in WAITING and not (names or plan.handler))
            if result.changed:  # it would stay due for ever
                transitions.conclude(record, result, self.settings)
                with events.changing(connection, record):
                    events.save(connection, record)
                self.notifier.attempted(connection, source, result)
            return result

    def requeue(
        self, connection: Connection, source: Source, key: str, content: Content | None
    ) -> Result | None:
        """For a deferred source: make a dead or ignored event due, if a handler is left to run."""
        with connection.lock(key):
            record = events.load(connection, key)
            if record is None:
                return None
            if names := REDELIVERY.handlers(source, record):
                transitions.reopen(record, names, REDELIVERY)
                transitions.end(record, State.PENDING)
                record.due_at = now()
                with events.changing(connection, record):
                    events.save(connection, record, content)
            return Result(record)

    def _load(self, connection: Connection, key: str, plan: Plan) -> Record | None:
        record = events.load(connection, key)
        if connection.dialect.locks_end_with_commit and record and record.started_at:
            left = min(record.started_at + _HEAD_START - now(), _HEAD_START)
            if plan.covers(record) and left > timedelta():
                time.sleep(left.total_seconds())
                return events.load(connection, key)
        return record

    def _bury(self, connection: Connection, source: Source, record: Record) -> Result:
        error = ProcessDied("the last attempt never ended: its process or connection was lost")
        unsettled = [name for name, outcome in record.handlers.items() if not outcome.settled]
        transitions.end(record, State.DEAD)
        with events.changing(connection, record):
            events.save(connection, record)
            for name in unsettled[:1]:
                events.set_failure(connection, record.key, failure_of(name, error))
        result = Result(replace(record), errors=dict.fromkeys(unsettled[:1], error))
        self.notifier.attempted(connection, source, result)
        return result

    def _run(
        self,
        connection: Connection,
        source: Source,
        record: Record,
        names: list[str],
        force: bool = False,
    ) -> Result:
        result = Result(record)
        for name in names:
            result.ran.append(name)
            last, began = name == names[-1], time.perf_counter()
            try:
                result.record = self._succeed(connection, source, result, name, last, force)
            except events.Superseded:
                raise
            except Unavailable as error:
                log_event(logging.ERROR, record, "unavailable", f"{name} was cut off", error)
                raise
            except Exception as error:
                result.errors[name] = error
                _log_error(record, name, error)
                result.record = self._fail(connection, result, name, last)
            result.seconds[name] = time.perf_counter() - began
        self.notifier.attempted(connection, source, result)
        return result

    def _succeed(
        self,
        connection: Connection,
        source: Source,
        result: Result,
        name: str,
        last: bool,
        force: bool,
    ) -> Record:
        """Commit a handler's writes together with the record of its success."""
        with self.database.users_transaction(connection) as transaction:
            events.claim(connection, result.record)
            outcome = invoke(
                transaction,
                source,
                result.record,
                name,
                keep_keys=self.settings.keep_ids,
                force=force,
            )
            transaction.keep_session()
            after = self._after(result, name, outcome, last)
            events.save(connection, after)
            if after.attempts > 1:
                events.clear_failure(connection, after.key, name)
        return after

    def _fail(self, connection: Connection, result: Result, name: str, last: bool) -> Record:
        error = result.errors[name]
        after = self._after(result, name, outcome_of(error), last)
        with events.changing(connection, after):
            events.save(connection, after)
            events.set_failure(connection, after.key, failure_of(name, error))
        return after

    def _after(self, result: Result, name: str, outcome: Outcome, last: bool) -> Record:
        after = transitions.with_outcome(result.record, name, outcome)
        if last:
            transitions.conclude(after, result, self.settings)
        return after


def _log_error(record: Record, name: str, error: Exception) -> None:
    outcome, detail = outcome_of(error), f"{name} raised {summary(error)}"
    if outcome is Outcome.FAILED:
        log_event(logging.ERROR, record, outcome.value, detail, error)
    else:
        log_event(logging.WARNING, record, outcome.value, detail)
