"""Running stored events again, for the command line and the dashboard alike."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .channel import Channel
from .dispatch import Dispatcher, Result
from .errors import InProgress
from .failures import summary
from .plans import Plan
from .records import Record, State


@dataclass(frozen=True)
class Report:
    """What became of one event."""

    record: Record
    #: One word, to count by.
    result: str
    detail: str = ""
    handlers: list[str] = field(default_factory=list)
    ok: bool = True


def replay(
    dispatcher: Dispatcher,
    channels: Mapping[str, Channel],
    records: Iterable[Record],
    plan: Plan,
    *,
    dry_run: bool = False,
) -> Iterator[Report]:
    for record in records:
        channel = channels[record.source]
        names = plan.handlers(channel, record)
        if not names:
            yield _skipped(record, plan)
        elif record.pruned:
            yield _pruned(record)
        elif dry_run:
            yield Report(record, "would run", handlers=names)
        else:
            try:
                result = dispatcher.process(channel, record.key, plan)
            except InProgress:
                yield busy(record)
            else:
                yield report_of(result, plan) if result else _pruned(record)


def report_of(result: Result, plan: Plan) -> Report:
    record = result.record
    if result.errors:
        detail = "; ".join(f"{name}: {summary(error)}" for name, error in result.errors.items())
        return Report(record, "failed", detail, result.ran, ok=False)
    if result.ran:
        return Report(record, "ran", handlers=result.ran)
    return _pruned(record) if record.pruned else _skipped(record, plan)


def busy(record: Record) -> Report:
    return Report(record, "busy", "someone else is running it right now", ok=False)


def _pruned(record: Record) -> Report:
    detail = "its payload has been pruned; replay it from the provider's JSON with --file"
    return Report(record, "pruned", detail, ok=False)


def _skipped(record: Record, plan: Plan) -> Report:
    if record.defect:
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
