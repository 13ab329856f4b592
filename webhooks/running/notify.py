"""Telling the log and the signals' receivers what has been committed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from blinker import Signal

from .. import signals
from ..model.handlers import require_finished
from ..model.logs import fields, log, log_event
from ..model.records import Record, State
from ..receiving.arrivals import Arrival
from ..store.connection import Link
from .channel import Channel
from .transitions import Result


@dataclass(frozen=True)
class Announcer:
    """Given a ``link``, receivers wait until its connection is free: they may want one too."""

    sender: object

    def stored(self, link: Link, channel: Channel, record: Record) -> None:
        level = logging.ERROR if record.defect else logging.DEBUG
        if record.started_at is None:  # otherwise its attempt's line follows at once
            level = max(level, logging.INFO)
        log_event(level, record, record.state.value, record.defect or f"stored as {record.state}")
        self._about(link, signals.event_received, channel, lambda: record)
        if record.defect:
            self._about(link, signals.event_dead, channel, lambda: record, errors={}, seconds={})

    def attempted(self, link: Link, channel: Channel, result: Result) -> None:
        record, state = result.record, result.record.state
        level = logging.ERROR if state is State.DEAD else logging.INFO
        log_event(level, record, state.value, f"{state} (attempt {record.attempts})")
        about = partial(self._about, link, channel=channel, record=lambda: record)
        if state is State.DEAD:
            about(signals.event_dead, errors=result.errors, seconds=result.seconds)
        elif result.errors:
            about(signals.event_failed, errors=result.errors, seconds=result.seconds)
        elif state is State.DONE:
            about(signals.event_done, seconds=result.seconds)

    def conflict(self, link: Link, channel: Channel, record: Record) -> None:
        detail = "arrived again with different content, which is kept as a conflict"
        log_event(logging.ERROR, record, "conflict", detail)
        self._about(link, signals.conflict_received, channel, lambda: record)

    def duplicate(self, arrival: Arrival) -> None:
        if log.isEnabledFor(logging.INFO):
            source, event_id = arrival.channel.name, arrival.parsed.id
            extra = fields(source, "duplicate", event_id)
            log.info("%s event %r: duplicate", source, event_id, extra=extra)
        self._about(None, signals.duplicate_received, arrival.channel, arrival.record)

    def _about(
        self,
        link: Link | None,
        signal: Signal,
        channel: Channel,
        record: Callable[[], Record],
        **more: Any,
    ) -> None:
        if not signal.has_receivers_for(self.sender):
            return

        def tell() -> None:
            send(signal, self.sender, event=channel.event(record()), **more)

        if link:
            link.afterwards.append(tell)
        else:
            tell()


def send(signal: Signal, sender: object, **details: Any) -> None:
    for receiver in signal.receivers_for(sender):
        try:
            require_finished(receiver(sender, **details), "the receiver")
        except Exception:
            log.exception("The signal receiver %r raised", receiver)
