"""What ``check`` complains of, in the stored events."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from ..model.records import FINISHED, Record, State, now
from ..model.refusals import KEPT_FOR
from ..model.settings import Settings
from ..model.text import counted, span
from ..store import counts, due, events, kept_refusals, removal
from ..store.database import Database
from . import indexing

#: How long past its due time an event may wait before that means that no worker is running.
OVERDUE_AFTER = timedelta(minutes=10)
#: How long an attempt may run before it is taken to hang.
HUNG_AFTER = timedelta(minutes=1)
_MOST_HUNG = 10
_READ_IN_EACH_STATE = 5


def problems(database: Database, settings: Settings, sources: Sequence[str]) -> Iterator[str]:
    """Each names what is wrong and the command that deals with it."""
    with database.reading() as connection:
        numbers = counts.by_state(connection, sources, (State.DEAD, State.CONFLICT))
        overdue = {
            name: counts.due_before(connection, name, now() - OVERDUE_AFTER) for name in sources
        }
        hung = [
            record
            for name in sources
            for record in due.open_since(connection, name, now() - HUNG_AFTER, _MOST_HUNG)
        ]
        unpruned = removal.anything_older(
            connection,
            sources,
            ids=now() - _with_grace(settings.keep_ids),
            payloads=now() - _with_grace(settings.keep_payloads),
            expiry=now() - timedelta(days=1),
        )
        too_old = now() - _with_grace(KEPT_FOR)
        unpruned |= any(kept_refusals.any_older(connection, name, too_old) for name in sources)
        kept_since = now() - settings.keep_payloads
        unreadable = {
            error.reason: error
            for name in sources
            for state in State
            for error in events.unreadable_at_the_ends(
                connection,
                name,
                state,
                kept_since if state in FINISHED else None,
                _READ_IN_EACH_STATE,
            )
        }
    yield from map(str, unreadable.values())
    for name in sources:
        if dead := numbers[name, State.DEAD]:
            yield f"{name}: {counted(dead, 'dead event')}. Use `replay` or `discard`."
        if conflicts := numbers[name, State.CONFLICT]:
            yield f"{name}: {counted(conflicts, 'conflict')}. Use `show`, then `discard`."
        if overdue[name]:
            late = f"{counted(overdue[name], 'event')} overdue by more than {span(OVERDUE_AFTER)}"
            yield f"{name}: {late}. Is `work` running?"
    yield from map(_hanging, hung)
    yield from indexing.problems(database, sources)
    if unpruned:
        yield "Pruning is overdue. Run `work`, or `prune` on a schedule."


def _hanging(record: Record) -> str:
    left = (name for name, outcome in record.handlers.items() if not outcome.settled)
    return (
        f"{record.source}: handler {next(left, '')!r} began on event {record.id!r} "
        f"{span(now() - (record.started_at or now()))} ago and has not ended. The log has its "
        "stack, unless its process died. Give it a timeout=."
    )


def _with_grace(keep: timedelta) -> timedelta:
    return keep + min(keep / 10, timedelta(days=1))
