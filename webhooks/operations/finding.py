"""Finding events by one piece of text: an ID, a key, or something that they are about."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ..model.events import is_key
from ..model.records import Record, Selection, State
from ..running.source import SourceConfig
from ..store import search
from ..store.database import Database
from ..store.transaction import current_transaction
from . import indexing


def named(database: Database, sources: Sequence[str], text: str) -> Iterator[Record]:
    """The events and conflicts that have ``text`` as their ID or key."""
    everything = Selection(sources=tuple(sources), states=tuple(State))
    # A pasted ID often brings a space along, but an ID may also end in one.
    yield from search.find(database, replace(everything, ids=(text, text.strip())))
    if is_key(key := text.strip()):
        yield from search.find(database, replace(everything, keys=(key,)))


def prepare_index(
    database: Database, sources: Mapping[str, SourceConfig], seconds: float
) -> list[str]:
    """Index new events for up to ``seconds``. Returns why a search may still miss some."""
    return [
        *_left_unread(database, sources.values(), seconds),
        *indexing.problems(database, list(sources)),
    ]


def _left_unread(
    database: Database, sources: Iterable[SourceConfig], seconds: float
) -> Iterator[str]:
    # Indexing would wait for the app's locks, or commit its writes.
    is_blocked = current_transaction() or database.app_holds_writes()
    if is_blocked or not indexing.catch_up(database, sources, seconds):
        yield (
            "The index of references may not be complete, so the newest events may be missing. "
            "The worker completes it, and so does `list --about`."
        )
