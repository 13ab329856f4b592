"""What the sender of an event is told."""

from typing import NamedTuple

from ..errors import Unavailable
from ..model.records import Outcome, State
from ..model.verdicts import Verdict
from ..running.transitions import Result


class Receipt(NamedTuple):
    """A verdict on a delivered event. It has no record, because a duplicate reads none."""

    verdict: Verdict
    #: ``None`` for a conflict, and while someone else has the event.
    state: State | None = None
    retry_after: float | None = None
    #: A file has given it to one handler, and the others have yet to see it.
    is_partial: bool = False


def receipt_of(result: Result) -> Receipt:
    state = result.record.state
    if errors := result.raised(Outcome.FAILED):
        is_outage = any(isinstance(error, Unavailable) for error in errors)
        return Receipt(Verdict.UNAVAILABLE if is_outage else Verdict.FAILED, state)
    if result.raised(Outcome.RETRY):
        return Receipt(Verdict.NOT_YET, state, result.retry_after)
    return Receipt(Verdict.ACCEPTED, state)
