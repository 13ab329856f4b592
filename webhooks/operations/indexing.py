"""Storing events' references after the fact, so that a delivery pays nothing for them.

The worker keeps up, and whoever searches or prunes first reads what is left. Events that an
earlier release stored need no special case.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from ..errors import CallbackFailed, Unreadable
from ..model.findings import Finding, Kind
from ..model.logs import log
from ..model.records import Record
from ..model.text import counted
from ..running.source import SourceConfig
from ..store import bookmarks, events, references
from ..store.bookmarks import Bookmark
from ..store.connection import Connection
from ..store.database import Database
from ..store.references import Found

BATCH = 500
_WHOLE_ROWS_A_STATEMENT = 50


def catch_up(
    database: Database, sources: Iterable[SourceConfig], seconds: float | None = None
) -> bool:
    """Call it before a search by ``about``. False if ``seconds`` ran out with events unread."""
    deadline = None if seconds is None else time.monotonic() + seconds
    batches = Indexer(database, sources).batches()
    return not any(left and deadline and time.monotonic() > deadline for left in batches)


def problems(database: Database, sources: Sequence[str]) -> list[str]:
    return [str(each) for each in findings(database, sources)]


def findings(database: Database, sources: Sequence[str], cap: int | None = None) -> list[Finding]:
    """Why a search by ``about`` may miss events, even after catching up."""
    with database.reading() as connection:
        found = references.missing(connection, sources, cap)
    more = " or more" if cap and sum(number for *_, number in found) >= cap else ""
    return [
        Finding(
            Kind.UNINDEXED,
            source,
            f"`--about` may miss {counted(number, 'event')}{more}, because {problem}.",
            "The log has the error. Each search, and `prune`, tries again.",
        )
        for source, problem, number in found
    ]


class Indexer:
    def __init__(self, database: Database, sources: Iterable[SourceConfig]) -> None:
        self._database = database
        self._sources = {source.name: source for source in sources}
        self._logged: set[tuple[str, str]] = set()
        #: The ``seq`` of the newest event when :meth:`batches` began. It reads at least that far.
        self.goal = 0

    def batches(self, *, retry: bool = True) -> Iterator[int]:
        """Commits a batch at a time, and after each yields roughly how many events are left.

        With ``retry``, events whose references could not be worked out are tried again.
        """
        with self._connect() as connection:
            self.goal = bookmarks.last_seq(connection)
            stored = bookmarks.read(connection)
        # Sources that have come equally far, as is usual, share one pass over the table.
        groups: dict[Bookmark, list[str]] = {}
        for name in self._sources:
            groups.setdefault(stored.get(name, Bookmark()), []).append(name)
        for names in groups.values():
            yield from self._new_events(names)
        if stored:  # otherwise whatever is queued has been tried just now
            yield from self._queued_events(retry)

    def _new_events(self, names: list[str]) -> Iterator[int]:
        while True:
            with self._connect() as connection:
                before = _least(connection, names)
                places, after = bookmarks.advance(connection, before, BATCH)
            if after == before:
                return
            found = self._read([place.event_key for place in places if place.source in names])
            with self._connect() as connection, connection.transaction():
                bookmarks.lock(connection)
                if _least(connection, names) != before:  # someone else has been quicker
                    continue
                references.add(connection, found)
                for name in names:
                    bookmarks.write(connection, name, after)
            yield max(self.goal - after.seq, 0)
            if before.seq < after.seq and after.seq >= self.goal:
                return  # or steady deliveries would keep a search waiting for ever

    def _queued_events(self, retry: bool) -> Iterator[int]:
        names, after = list(self._sources), ""
        while True:
            with self._connect() as connection:
                keys = references.queued(connection, names, after, BATCH, failed_too=retry)
            if not keys:
                return
            found = dict.fromkeys(keys, Found(())) | self._read(keys)
            with self._connect() as connection, connection.transaction():
                bookmarks.lock(connection)
                references.add(connection, found)
            after = keys[-1]
            yield BATCH if len(keys) == BATCH else 0

    def _read(self, keys: list[str]) -> dict[str, Found]:
        """We hold no connection while ``references=`` runs, because that function may need one."""
        found = {}
        for start in range(0, len(keys), _WHOLE_ROWS_A_STATEMENT):
            with self._connect() as connection:
                fetched = events.fetch(connection, keys[start : start + _WHOLE_ROWS_A_STATEMENT])
            for key, each in fetched.items():
                try:
                    record = each.record() or self._load(key)
                except Unreadable as error:
                    found[key] = self._failed(each.row.source, "the payload cannot be read", error)
                else:
                    found[key] = self._references(record) if record else Found(())
        return found

    def _load(self, key: str) -> Record | None:
        with self._connect() as connection:
            return events.load(connection, key)

    def _references(self, record: Record) -> Found:
        texts: list[str] = []
        try:
            for text in self._sources[record.source].references_of(record):
                texts.append(text)
        except CallbackFailed as error:
            return self._failed(record.source, str(error), error)._replace(texts=texts)
        return Found(texts)

    def _failed(self, source: str, problem: str, error: Exception) -> Found:
        if (source, problem) not in self._logged:
            self._logged.add((source, problem))
            log.error("%s: events could not be indexed: %s", source, problem, exc_info=error)
        return Found((), problem)

    def _connect(self) -> AbstractContextManager[Connection]:
        """A search must not commit what the app has written, unless they share a connection."""
        database = self._database
        if database.has_one_connection:
            return database.connect()
        return database.connect_beside_session()


def _least(connection: Connection, names: list[str]) -> Bookmark:
    """The earliest of these sources' bookmarks, with the gaps of them all."""
    stored = bookmarks.read(connection)
    each = [stored.get(name, Bookmark()) for name in names]
    least = min(each, key=lambda bookmark: bookmark.seq)
    return least._replace(gaps=tuple(sorted({gap for it in each for gap in it.gaps})))
