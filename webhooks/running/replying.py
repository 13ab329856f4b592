"""Running a reply. The event, the reply's writes and its response are one commit.

Until that commit the event is not stored, so no worker or replay of any release can find it.
"""

import logging
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from ..errors import ReplyFailed
from ..model import sentry
from ..model.logs import log_event
from ..model.records import Outcome, Record, now
from ..model.replies import Reply
from ..model.settings import Settings
from ..store import events, replies
from ..store.connection import Connection
from ..store.database import Database
from ..store.transaction import Transaction
from . import failures, telemetry, tracing, watchdog
from .failures import TimedOut
from .source import Source

#: Turns what a reply returned into the response to store. It may raise to roll the reply back.
Render = Callable[[object], bytes]

_TRIES_AT_A_RACE = 5


class NotFinal(Exception):
    """Raised by a :data:`Render` for a response that is to be sent but not committed."""

    def __init__(self, status: int, response: Any) -> None:
        super().__init__(f"the reply returned {status}")
        self.status, self.response = status, response


@dataclass(frozen=True)
class Replying:
    database: Database
    settings: Settings
    source: Source
    reply: Reply
    record: Record
    render: Render

    def run(self, connection: Connection) -> bytes | None:
        """The committed response, or ``None`` if someone else has stored the event first.

        Raises :class:`InProgress`, :class:`Unavailable` or :class:`ReplyFailed`.
        """
        span = None
        with connection.lock(self.record.key), ExitStack() as stack:
            for tries in count(1):
                has_begun = False
                try:
                    with self.database.users_transaction(connection) as transaction:
                        connection.lock_for_transaction(self.record.key)
                        if not events.add_uncommitted(connection, self.record):
                            return None
                        has_begun = True
                        # It begins only now, so that a copy that came second has none.
                        span = span or stack.enter_context(
                            telemetry.handler(self._attempted, self.reply.name)
                        )
                        response = self._respond(transaction, span)
                    span.end(Outcome.SUCCEEDED)
                    return response
                except failures.OF_A_HANDLER as error:
                    failures.stop_if_debugger_quit(error)
                    if isinstance(error.__cause__, TimedOut):  # we cut the connection ourselves
                        raise self._failed(error.__cause__, span) from None
                    if tries < _TRIES_AT_A_RACE and _lost_a_race(connection, error):
                        time.sleep(random.uniform(0, 0.01 * 2**tries))
                    elif not has_begun or isinstance(error, SystemExit):
                        raise  # SystemExit is how gunicorn stops a worker
                    else:
                        raise self._failed(error, span) from None
        raise AssertionError

    @property
    def _attempted(self) -> Record:
        return replace(self.record, attempts=1)

    def _failed(self, error: BaseException, span: tracing.Span | None) -> ReplyFailed:
        assert span
        outcome = failures.outcome_of(error)
        span.end(outcome, error)
        # A timeout is reported when the time is up.
        if outcome is not Outcome.RETRY and not isinstance(error, NotFinal | TimedOut):
            sentry.report(self._attempted, "failed", "", error, "")
        return ReplyFailed(self.reply.name, self.record.id, error)

    def _respond(self, transaction: Transaction, span: tracing.Span) -> bytes:
        event = self.source.event(self._attempted)
        with self._watched(transaction, span):
            with self.source.arounds.wrapping(transaction, event, self.reply.name):
                response = self.render(self.reply.function(event))
            transaction.keep_session()
        expires_at = now() + self.settings.keep_ids
        replies.put(transaction.connection, self.record.key, response, expires_at)
        return response

    @contextmanager
    def _watched(self, transaction: Transaction, span: tracing.Span) -> Iterator[None]:
        """When the time is up, another thread rolls back and frees the locks."""
        connection, timeout = transaction.connection, self.settings.handler_timeout
        cut = connection.cutter() if timeout else None
        expiry: Future[TimedOut] = Future()

        def on_slow(stack: str) -> None:
            detail = f"{self.reply.name} is still running"
            log_event(logging.WARNING, self.record, "slow", detail, stack=stack)

        def on_timeout(stack: str) -> None:
            assert timeout and cut  # noqa: PT018
            error = TimedOut(timeout, stack)
            try:
                transaction.guard.condemn(f"The reply has timed out: {error}.")
                # It may never return, so this cannot wait for the error that is logged then.
                detail = f"{self.reply.name} timed out: {error}"
                log_event(logging.WARNING, self.record, "failed", detail, stack=stack)
                sentry.report(self.record, "failed", detail, None, stack)
                span.end(Outcome.FAILED, error)
                cut()
            finally:
                expiry.set_result(error)

        watch = watchdog.Watch(timeout, telemetry.carried(on_slow), telemetry.carried(on_timeout))
        try:
            with watch:
                yield
        finally:
            if watch.expired:
                error = expiry.result()  # the other thread has finished with our connection
                if connection.is_cut:
                    connection.core.invalidate()
                raise error


def _lost_a_race(connection: Connection, error: BaseException) -> bool:
    return any(map(connection.dialect.lost_a_race, failures.causes(error)))
