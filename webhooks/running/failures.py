"""What we keep of an exception that a handler raised."""

import re
import traceback
from types import TracebackType

from ..errors import GiveUp, InProgress, Retry, WebhooksError
from ..model.records import Failure, Outcome, now
from ..model.text import shorten

# A word with a digit in it is most often an ID, an amount or an address.
_VARIABLE = re.compile(r"[\w.@:-]*[\d@][\w.@:-]*")
_OURS = f"{__name__.partition('.')[0]}."


class MissingHandler(WebhooksError, LookupError):
    """The event needs a handler that this process does not have."""


class ProcessDied(WebhooksError):
    """An attempt began and never ended."""


def outcome_of(error: Exception) -> Outcome:
    if isinstance(error, GiveUp):
        return Outcome.GAVE_UP
    return Outcome.RETRY if isinstance(error, Retry | InProgress) else Outcome.FAILED


def summary(error: BaseException) -> str:
    kind = type(error).__name__
    try:
        message = str(error).partition("\n")[0]
    except Exception:
        message = ""
    return shorten(f"{kind}: {message}" if message else kind, 500)


def failure_of(handler: str, error: Exception) -> Failure:
    kind, colon, message = summary(error).partition(": ")
    return Failure(
        handler=handler,
        error=kind + colon + message,
        cause=(kind + colon + _VARIABLE.sub("…", message))[:200],
        traceback=shorten(
            "".join(traceback.format_exception(type(error), error, _users_part(error))), 20_000
        ),
        failed_at=now(),
    )


def _users_part(error: Exception) -> TracebackType | None:
    """The traceback from where it leaves this package, or all of it if it never does."""
    step = error.__traceback__
    while step and step.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
        step = step.tb_next
    return step or error.__traceback__
