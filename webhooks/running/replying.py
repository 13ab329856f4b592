"""Running a reply. The event, the reply's writes and its response are one commit.

Until that commit the event is not stored, so no worker or replay of any release can find it.
"""

import logging
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

from ..errors import ReplyFailed
from ..model.logs import log_event
from ..model.records import Record, now
from ..model.replies import Reply
from ..model.settings import Settings
from ..store import events, replies
from ..store.connection import Connection
from ..store.database import Database
from ..store.transaction import Transaction
from . import failures, watchdog
from .failures import TimedOut
from .source import Source

#: Turns what a reply returned into the response to store. It may raise to roll the reply back.
Render = Callable[[object], bytes]

_TRIES_AT_A_RACE = 5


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
        with connection.lock(self.record.key):
            for tries in count(1):
                has_begun = False
                try:
                    with self.database.users_transaction(connection) as transaction:
                        connection.lock_for_transaction(self.record.key)
                        if not events.add_uncommitted(connection, self.record):
                            return None
                        has_begun = True
                        return self._respond(transaction)
                except failures.OF_A_HANDLER as error:
                    failures.stop_if_debugger_quit(error)
                    if isinstance(error.__cause__, TimedOut):  # we cut the connection ourselves
                        raise self._failed(error.__cause__) from None
                    if tries < _TRIES_AT_A_RACE and _lost_a_race(connection, error):
                        time.sleep(random.uniform(0, 0.01 * 2**tries))
                    elif not has_begun or isinstance(error, SystemExit):
                        raise  # SystemExit is how gunicorn stops a worker
                    else:
                        raise self._failed(error) from None
        raise AssertionError

    def _failed(self, error: BaseException) -> ReplyFailed:
        return ReplyFailed(self.reply.name, self.record.id, error)

    def _respond(self, transaction: Transaction) -> bytes:
        event = self.source.event(replace(self.record, attempts=1))
        with self._watched(transaction):
            with self.source.arounds.wrapping(transaction, event, self.reply.name):
                response = self.render(self.reply.function(event))
            transaction.keep_session()
        expires_at = now() + self.settings.keep_ids
        replies.put(transaction.connection, self.record.key, response, expires_at)
        return response

    @contextmanager
    def _watched(self, transaction: Transaction) -> Iterator[None]:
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
                cut()
            finally:
                expiry.set_result(error)

        watch = watchdog.Watch(timeout, on_slow, on_timeout)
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
