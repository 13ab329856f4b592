"""Counting what is stored."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

import sqlalchemy as sa

from ..records import KeyKind, State, now
from .link import Link
from .tables import events, keys


def counts(
    link: Link, sources: Sequence[str], states: Sequence[State] = tuple(State)
) -> Counter[tuple[str, State]]:
    query = (
        sa.select(events.c.source, events.c.state, sa.func.count())
        .where(events.c.source.in_(sources), events.c.state.in_([each.value for each in states]))
        .group_by(events.c.source, events.c.state)
    )
    return Counter({(source, State(state)): count for source, state, count in link.read(query)})


def due_before(link: Link, source: str, moment: datetime) -> int:
    query = sa.select(sa.func.count()).where(events.c.source == source, events.c.due_at < moment)
    return int(link.read(query)[0][0])


def key_counts(link: Link) -> dict[str, int]:
    """Live keys by kind, and the expired ones that wait for ``prune``."""
    by_kind = sa.select(keys.c.kind, sa.func.count()).where(keys.c.expires_at > (moment := now()))
    live = dict(link.read(by_kind.group_by(keys.c.kind)))
    expired = link.read(sa.select(sa.func.count()).where(keys.c.expires_at <= moment))[0][0]
    return {**{kind.value: live.get(kind, 0) for kind in KeyKind}, "expired": expired}
