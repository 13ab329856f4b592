"""How far through the table of events each source's references have been stored.

Events are read in the order of ``seq``. Two things keep that from being a plain counter: a
transaction may commit after one with a higher number, and SQLite gives the numbers of deleted
rows at the end of a table to new rows.
"""

import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from .columns import to_microseconds
from .connection import Connection
from .tables import bookmarks, events

#: A missing number is watched this long, far longer than a transaction that stores events lasts.
GAP_SECONDS = 3600
#: A number that is missing this far from the table's end was pruned, and is not watched.
_GAP_REACH = 50_000
_GAPS_A_STATEMENT = 200
#: The row whose lock writers of references take. No source can have this name.
_LOCK = "*"

_PLACES = sa.select(events.c.seq, events.c.event_key, events.c.received_at, events.c.source)
_LAST = sa.select(sa.func.max(events.c.seq))


class Anchor(NamedTuple):
    """A row that has been read. While it exists, no number below it is given out again."""

    seq: int
    key: str
    received_at: int


class Gap(NamedTuple):
    """Numbers that had no row when they were passed, both ends included."""

    first: int
    last: int
    noticed_at: int


class Bookmark(NamedTuple):
    """Every row up to the last anchor has been read, except for those in the gaps."""

    anchors: tuple[Anchor, ...] = ()
    gaps: tuple[Gap, ...] = ()

    @property
    def seq(self) -> int:
        return self.anchors[-1].seq if self.anchors else 0


def read(connection: Connection) -> dict[str, Bookmark]:
    found = connection.read(sa.select(bookmarks).where(bookmarks.c.source != _LOCK))
    return {
        source: Bookmark(tuple(map(Anchor._make, anchors)), tuple(map(Gap._make, gaps)))
        for source, (anchors, gaps) in found
    }


def lock(connection: Connection) -> None:
    """Wait for other writers of references, and hold them off until this transaction ends."""
    take = sa.update(bookmarks).where(bookmarks.c.source == _LOCK).values(bookmark=[])
    if not connection.write(take):
        connection.add_new(bookmarks, {"source": _LOCK, "bookmark": []})
        connection.write(take)


def write(connection: Connection, source: str, bookmark: Bookmark) -> None:
    """Call it under :func:`lock`."""
    change = sa.update(bookmarks).where(bookmarks.c.source == source).values(bookmark=bookmark)
    if not connection.write(change):
        connection.add_new(bookmarks, {"source": source, "bookmark": bookmark})


def drop_anchors(connection: Connection, keys: Collection[str]) -> None:
    """Forget the anchors of deleted events. Call it under :func:`lock`.

    An import may bring such a row back with the same number and time, and it must be read again.
    """
    for source, bookmark in read(connection).items():
        kept = tuple(anchor for anchor in bookmark.anchors if anchor.key not in keys)
        if kept != bookmark.anchors:
            write(connection, source, bookmark._replace(anchors=kept))


def last_seq(connection: Connection) -> int:
    return connection.read(_LAST)[0][0] or 0


def advance(connection: Connection, bookmark: Bookmark, most: int) -> tuple[list[Any], Bookmark]:
    """The next rows to read, of any source, and the bookmark for when they have been."""
    moment = int(time.time())
    anchored = _PLACES.where(events.c.seq.in_([anchor.seq for anchor in bookmark.anchors]))
    standing = set(map(_anchor, connection.read(anchored)))
    anchors = [anchor for anchor in bookmark.anchors if anchor in standing]
    seq = anchors[-1].seq if anchors else 0
    watched = [gap for gap in bookmark.gaps if gap.last < seq]
    if late := _in_gaps(connection, watched, most):
        gaps = [part for gap in watched for part in _without(gap, late)]
        return late, Bookmark(tuple(anchors), tuple(gaps))
    gaps = [gap for gap in watched if gap.noticed_at + GAP_SECONDS > moment]
    found = list(connection.read(_PLACES.where(events.c.seq > seq).order_by("seq").limit(most)))
    if found:
        reach = last_seq(connection) - _GAP_REACH
        passed = _without(Gap(seq + 1, found[-1].seq, moment), found)
        gaps += [gap for gap in passed if gap.last > reach]
        anchors = _thinned([*anchors, _anchor(found[-1])])
    return found, Bookmark(tuple(anchors), tuple(gaps))


def _anchor(row: Any) -> Anchor:
    return Anchor(row.seq, row.event_key, to_microseconds(row.received_at))


def _thinned(anchors: list[Anchor]) -> list[Anchor]:
    """Keep one anchor for each doubling of the distance from the end.

    If the newest anchors are deleted, only a few rows then have to be read again.
    """
    by_distance = {(anchors[-1].seq - it.seq).bit_length(): it for it in reversed(anchors)}
    return sorted(by_distance.values())


def _in_gaps(connection: Connection, gaps: Sequence[Gap], most: int) -> list[Any]:
    for start in range(0, len(gaps), _GAPS_A_STATEMENT):
        some = gaps[start : start + _GAPS_A_STATEMENT]
        within = sa.or_(*(events.c.seq.between(gap.first, gap.last) for gap in some))
        if found := connection.read(_PLACES.where(within).limit(most)):
            return sorted(found, key=lambda row: row.seq)
    return []


def _without(gap: Gap, found: Sequence[Any]) -> list[Gap]:
    """What is left of ``gap`` around the rows ``found``, which are in order."""
    taken = [row.seq for row in found if gap.first <= row.seq <= gap.last]
    edges = zip([gap.first - 1, *taken], [*taken, gap.last + 1], strict=True)
    return [Gap(low + 1, high - 1, gap.noticed_at) for low, high in edges if high - low > 1]
