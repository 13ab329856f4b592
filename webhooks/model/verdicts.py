"""What became of an event when it was delivered, replayed or discarded."""

from dataclasses import dataclass, field
from enum import StrEnum

from .records import Record


class Verdict(StrEnum):
    """Commands print these words, and the metrics use the names, so neither can change."""

    DUPLICATE = "duplicate"
    ACCEPTED = "accepted"
    CONFLICT = "conflict"
    BUSY = "busy"
    NOT_YET = "not yet"
    NOT_QUEUED = "not queued"
    FAILED = "failed"
    UNAVAILABLE = "unavailable"

    # These come only from commands and the dashboard.
    RAN = "ran"
    WOULD_RUN = "would run"
    SKIPPED = "skipped"
    LEFT_OUT = "left out by the filters"
    PRUNED = "pruned"
    UNREADABLE = "unreadable"
    TOO_OLD = "too old"
    DISCARDED = "discarded"
    RESTORED = "restored"
    CLEARED = "cleared"


_TROUBLE = (
    Verdict.CONFLICT,
    Verdict.BUSY,
    Verdict.FAILED,
    Verdict.NOT_QUEUED,
    Verdict.PRUNED,
    Verdict.UNREADABLE,
    Verdict.TOO_OLD,
)


@dataclass(frozen=True)
class Report:
    """A verdict on one event, with what a person needs to know of it."""

    record: Record
    verdict: Verdict
    detail: str = ""
    handlers: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.verdict not in _TROUBLE
