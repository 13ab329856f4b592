"""Searching by reference for an app whose Session may be in the middle of a transaction.

Such a Session may hold a lock that indexing would wait for, or see the index as it was before. So
the events that its view of the index lacks are matched by their payloads.
"""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..errors import CallbackFailed
from ..model.logs import log
from ..model.records import Record, Selection
from ..running.source import SourceConfig
from ..store import bookmarks, events, references, search
from ..store.database import Database
from ..store.transaction import current_transaction
from . import indexing


def newest_first(
    database: Database, sources: Mapping[str, SourceConfig], selection: Selection
) -> Iterator[Record]:
    """The events that ``selection.about`` selects, without their content."""
    chosen = [sources[name] for name in selection.sources]
    if not (current_transaction() or database.app_holds_writes()):
        indexing.catch_up(database, chosen)
    fresh = {it.key: it for source in chosen for it in _not_indexed(database, source, selection)}
    indexed = search.find(database, selection, newest_first=True)
    yield from heapq.merge(
        sorted(fresh.values(), key=lambda each: each.received_at)[::-1],
        (record for record in indexed if record.key not in fresh),
        key=lambda each: each.received_at,
        reverse=True,
    )


def _not_indexed(
    database: Database, source: SourceConfig, selection: Selection
) -> Iterator[Record]:
    has_warned = False
    for keys in filter(None, _unread_keys(database, source.name)):
        listed = search.find(database, replace(selection, about=None, keys=tuple(keys)))
        for record in events.with_content(database, listed):
            try:
                if source.is_about(record, selection.about):
                    yield replace(record, content=None)
            except CallbackFailed as error:
                if not has_warned:
                    log.exception("%s: a search may miss events, because %s", source.name, error)
                has_warned = True


def _unread_keys(database: Database, source: str) -> Iterator[list[str]]:
    """In batches: the events past the source's bookmark, and those that are queued."""
    with database.reading() as connection:
        bookmark = bookmarks.read(connection).get(source, bookmarks.Bookmark())
        goal = bookmarks.last_seq(connection)
    while True:
        with database.reading() as connection:
            places, bookmark = bookmarks.advance(connection, bookmark, indexing.BATCH)
        yield [place.event_key for place in places if place.source == source]
        if not places or places[-1].seq >= goal:
            break
    after = ""
    while True:
        with database.reading() as connection:
            keys = references.queued(connection, [source], after, indexing.BATCH, failed_too=True)
        if not keys:
            return
        yield keys
        after = keys[-1]
