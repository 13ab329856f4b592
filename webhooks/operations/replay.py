"""Running stored events again, for the command line and the dashboard alike."""

from dataclasses import dataclass, field

from ..errors import InProgress
from ..model.records import Content, Record, State
from ..running.dispatch import Dispatcher
from ..running.plans import Plan
from ..running.source import Source

#: The result for an event in a file that the filters did not choose.
LEFT_OUT = "left out by the filters"


@dataclass(frozen=True)
class Report:
    """What became of one event."""

    record: Record
    #: One word, to count by.
    result: str
    detail: str = ""
    handlers: list[str] = field(default_factory=list)
    ok: bool = True


def replay_one(
    dispatcher: Dispatcher,
    source: Source,
    record: Record,
    plan: Plan,
    dry_run: bool = False,
    content: Content | None = None,
) -> Report:
    """``record`` is from a listing. ``content`` stands in for a pruned payload."""
    names = plan.handlers(source, record)
    if not names:
        return _skipped(record, plan)
    if record.pruned and not content:
        return _pruned(record)
    if dry_run:
        return Report(record, "would run", handlers=names)
    try:
        result = dispatcher.process(source, record.key, plan, content)
    except InProgress:
        return busy(record)
    if result is None or result.record.pruned:
        return _pruned(record)
    if result.errors:
        return Report(result.record, "failed", result.complaint, result.ran, ok=False)
    if result.ran:
        return Report(result.record, "ran", handlers=result.ran)
    return _skipped(result.record, plan)


def busy(record: Record) -> Report:
    return Report(record, "busy", "someone else is running it right now", ok=False)


def _pruned(record: Record) -> Report:
    detail = "its payload has been pruned; replay it from the provider's JSON with --file"
    return Report(record, "pruned", detail, ok=False)


def _skipped(record: Record, plan: Plan) -> Report:
    if record.defect and record.state is State.DEAD:
        return Report(record, "failed", f"not an event: {record.defect}", ok=False)
    if record.state is State.DISCARDED:
        detail = "a discarded event runs only by its ID, with --force"
    elif record.state is State.CONFLICT:
        detail = "a conflict never runs"
    elif record.state is State.DONE and not plan.handler:
        detail = "done already"
    elif plan.handler in record.handlers:
        detail = f"{plan.handler} has succeeded already"
    else:
        detail = "no handler matches" if not record.handlers else "no handler is left to run"
    return Report(record, "skipped", detail)
