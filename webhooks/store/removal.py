"""Deleting what is stored."""

from collections.abc import Sequence

import sqlalchemy as sa

from .link import Link
from .tables import events, failures, horizons, keys, pieces


def forget_everything(link: Link, sources: Sequence[str]) -> None:
    ours = events.c.source.in_(sources)
    our_keys = sa.select(events.c.event_key).where(ours)
    with link.transaction():
        for table in (pieces, failures):
            link.write(sa.delete(table).where(table.c.event_key.in_(our_keys)))
        link.write(sa.delete(events).where(ours))
        link.write(sa.delete(horizons).where(horizons.c.source.in_(sources)))
        link.write(sa.delete(keys))
