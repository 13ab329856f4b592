"""Running stored events again, for the command line and the dashboard alike."""

from ..errors import InProgress
from ..model.records import Content, Record, State
from ..model.verdicts import Report, Verdict
from ..running.dispatch import Dispatcher
from ..running.plans import Plan
from ..running.source import Source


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
        return Report(record, Verdict.WOULD_RUN, handlers=names)
    try:
        result = dispatcher.process(source, record.key, plan, content)
    except InProgress:
        return busy(record)
    if result is None or result.record.pruned:
        return _pruned(record)
    if result.errors:
        return Report(result.record, Verdict.FAILED, result.complaint, result.ran)
    if result.ran:
        return Report(result.record, Verdict.RAN, handlers=result.ran)
    return _skipped(result.record, plan)


def busy(record: Record) -> Report:
    return Report(record, Verdict.BUSY, "someone else is running it right now")


def _pruned(record: Record) -> Report:
    detail = "its payload has been pruned; replay it from the provider's JSON with --file"
    return Report(record, Verdict.PRUNED, detail)


def _skipped(record: Record, plan: Plan) -> Report:
    if record.defect and record.state is State.DEAD:
        return Report(record, Verdict.FAILED, f"not an event: {record.defect}")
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
    return Report(record, Verdict.SKIPPED, detail)
