"""Counting what is stored. What the dashboard asks for reads a bounded number of rows."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

import sqlalchemy as sa

from ..errors import Unreadable
from ..model.records import WAITING, KeyKind, State, now
from . import rows
from .columns import to_microseconds
from .connection import Connection
from .keys import IS_A_KEY
from .tables import events, failures, keys

_EVENT_STATES = [state.value for state in State if state is not State.CONFLICT]
_BROKEN = (State.FAILED, State.DEAD)


class Cause(NamedTuple):
    """What a group of failures has in common."""

    source: str
    handler: str
    cause: str


class FailureGroup(NamedTuple):
    cause: Cause
    events: int
    last_failed_at: datetime
    #: The key of the group's newest event.
    key: str
    error: str


def by_state(
    connection: Connection,
    sources: Sequence[str],
    states: Sequence[State] = tuple(State),
    cap: int | None = None,
) -> Counter[tuple[str, State]]:
    """Count events by source and state. With ``cap``, each count stops at that number."""
    found = Counter[tuple[str, State]]()
    for source in sources:
        (row,) = connection.read(_count_query(tuple(states), cap), {"source": source})
        found.update({(source, state): count for state, count in zip(states, row, strict=True)})
    return found


@cache
def _count_query(states: tuple[State, ...], cap: int | None) -> sa.Executable:
    def count(state: State) -> sa.ScalarSelect[int]:
        ours = events.c.source == sa.bindparam("source"), events.c.state == state.value
        some = sa.select(events.c.received_at).where(*ours)
        if cap:
            some = some.order_by(events.c.received_at.desc()).limit(cap)
        return sa.select(sa.func.count()).select_from(some.subquery()).scalar_subquery()

    return sa.select(*map(count, states))


def due_before(connection: Connection, source: str, moment: datetime) -> int:
    waiting = events.c.source == source, events.c.state.in_([state.value for state in WAITING])
    query = sa.select(sa.func.count()).where(*waiting, events.c.due_at < moment)
    return int(connection.read(query)[0][0])


def key_counts(connection: Connection) -> dict[str, int]:
    """Live keys by kind, and the expired ones that wait for ``prune``."""
    by_kind = sa.select(keys.c.kind, sa.func.count()).where(keys.c.expires_at > (moment := now()))
    live = dict(connection.read(by_kind.group_by(keys.c.kind)))
    past = sa.select(sa.func.count()).where(keys.c.expires_at <= moment, IS_A_KEY)
    expired = connection.read(past)[0][0]
    return {**{kind.value: live.get(kind, 0) for kind in KeyKind}, "expired": expired}


def reach(connection: Connection, sources: Sequence[str], since: datetime, cap: int) -> datetime:
    """The earliest time, not before ``since``, after which no source has over ``cap`` events."""
    for source in sources:
        query = sa.select(events.c.received_at).where(
            events.c.source == source, events.c.received_at >= since
        )
        for (moment,) in connection.read(
            query.order_by(events.c.received_at.desc()).offset(cap).limit(1)
        ):
            since = moment + timedelta(microseconds=1)
    return since


def histogram(
    connection: Connection, sources: Sequence[str], since: datetime, width: timedelta
) -> Counter[tuple[int, State]]:
    """Count events by time slot and state. Slot 0 starts at ``since``, and each lasts ``width``."""
    # The numbers are literals, or PostgreSQL would not see that GROUP BY repeats the column.
    start, step = (
        sa.literal_column(str(number), sa.BigInteger)
        for number in (to_microseconds(since), width // timedelta(microseconds=1))
    )
    bucket = (sa.type_coerce(events.c.received_at, sa.BigInteger) - start) // step
    query = sa.select(bucket, events.c.state, sa.func.count()).where(
        events.c.source.in_(sources),
        events.c.state.in_(_EVENT_STATES),
        events.c.received_at >= since,
    )
    found = connection.read(query.group_by(bucket, events.c.state))
    return Counter({(int(index), State(state)): count for index, state, count in found})


def failure_groups(connection: Connection, source: str, cap: int, most: int) -> list[FailureGroup]:
    """The largest groups among the newest ``cap`` failed and the newest ``cap`` dead events."""
    groups = connection.read(_group_query(cap, most), {"source": source})
    if not groups:
        return []
    examples = sa.select(
        events.c.seq, failures.c.handler, *failures.c["event_key", "error", "cause"]
    )
    examples = examples.join_from(events, failures, failures.c.event_key == events.c.event_key)
    found = connection.read(examples.where(events.c.seq.in_([group.seq for group in groups])))
    example = {(row.seq, row.handler): row for row in found}
    merged: dict[Cause, FailureGroup] = {}
    for handler, _, count, last, seq in sorted(groups, key=lambda group: group.seq):
        if row := example.get((seq, handler)):
            try:
                error, text = rows.error_and_cause(connection.keyring, row)
            except Unreadable as unreadable:
                error, text = unreadable.in_place_of_text, row.cause
            # SQL sees one cause as several while its failures are under different keys.
            if same := merged.get(cause := Cause(source, handler, text)):
                count, last = count + same.events, max(last, same.last_failed_at)
            merged[cause] = FailureGroup(cause, count, last, row.event_key, error)
    return sorted(merged.values(), key=lambda group: -group.events)


@cache
def _group_query(cap: int, most: int) -> sa.Executable:
    newest = sa.union_all(
        *(
            sa.select(events.c.event_key, events.c.seq)
            .where(events.c.source == sa.bindparam("source"), events.c.state == state.value)
            .order_by(events.c.received_at.desc())
            .limit(cap)
            .subquery()
            .select()
            for state in _BROKEN
        )
    ).subquery()
    last, seq = sa.func.max(failures.c.failed_at), sa.func.max(newest.c.seq).label("seq")
    return (
        sa.select(failures.c.handler, failures.c.cause, sa.func.count(), last, seq)
        .join_from(newest, failures, failures.c.event_key == newest.c.event_key)
        .group_by(failures.c.handler, failures.c.cause)
        .order_by(sa.func.count().desc())
        .limit(most)
    )


def keys_failing_with(connection: Connection, cause: Cause, most: int) -> list[str]:
    """The keys of events that failed with ``cause``, oldest failure first.

    An event that is replayed and fails again thus goes to the back.
    """
    query = (
        sa.select(failures.c.event_key)
        .join_from(failures, events, failures.c.event_key == events.c.event_key)
        .where(
            events.c.source == cause.source,
            events.c.state.in_([state.value for state in _BROKEN]),
            failures.c.handler == cause.handler,
            failures.c.cause.in_(connection.keyring.labels(cause.cause)),
        )
    )
    return [
        row.event_key for row in connection.read(query.order_by(failures.c.failed_at).limit(most))
    ]
