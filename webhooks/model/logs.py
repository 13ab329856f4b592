"""The package's logger. Text from a request cannot forge a line or an escape code in it."""

import logging
import textwrap
from contextlib import nullcontext

from . import sentry
from .records import Record
from .text import printable, printable_lines

log = logging.getLogger("webhooks")
_STACK = "webhooks_stack"


def _neutralise(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    if record.exc_info:
        # Formatters print exc_text when it is set; error trackers still get exc_info.
        traceback = logging.Formatter().formatException(record.exc_info)
        record.exc_text = textwrap.indent(printable_lines(traceback), "    ")
    if stack := vars(record).pop(_STACK, None):
        record.stack_info = textwrap.indent(printable_lines(stack.rstrip()), "    ")
    return True


log.addFilter(_neutralise)


def fields(source: str, outcome: str, event_id: str | None = None) -> dict[str, str | None]:
    """The ``extra`` of a log record, for structured logging."""
    return {"source": source, "event_id": event_id and printable(event_id), "outcome": outcome}


def log_event(
    level: int,
    record: Record,
    outcome: str,
    detail: str = "",
    error: BaseException | None = None,
    stack: str = "",
    *,
    is_reported: bool = False,
) -> None:
    """Log a line about an event. An error also goes to Sentry, unless ``is_reported`` is set."""
    is_error = level >= logging.ERROR
    if is_error and not is_reported:
        sentry.report(record, outcome, detail or outcome, error, stack)
    if not log.isEnabledFor(level):
        return
    with sentry.muted() if is_error else nullcontext():
        log.log(
            level,
            "%s event %r: %s",
            *(record.source, record.id, detail or outcome),
            exc_info=error,
            extra={**fields(record.source, outcome, record.id), _STACK: stack},
        )
