"""Erasing what is stored about someone, for the command and ``hooks.erase`` alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from ..errors import InProgress, Unreadable, WebhooksError
from ..model.events import event_key
from ..model.records import UNFINISHED, Record, Selection, State
from ..model.refusals import KeptRequest
from ..model.text import counted
from ..running import transitions
from ..running.source import SourceConfig
from ..store import erasure, events, kept_refusals, removal, replies, search
from ..store.database import Database
from . import indexing
from .lookups import leave_session
from .spellings import holds, names


class Fate(StrEnum):
    EVENT = "event"  # erased, with its conflicts
    CONFLICT = "conflict"  # deleted, apart from any event
    REFUSAL = "kept refusal"  # deleted
    RUNNING = "running"  # not erased
    UNREADABLE = "unreadable"  # not searched


class Finding(NamedTuple):
    fate: Fate
    #: As it was before. ``None`` for a kept refusal.
    record: Record | None = None
    error: Exception | None = None


@dataclass(frozen=True)
class Eraser:
    """Each event is erased in one commit, so a run that is cut short can simply be repeated."""

    database: Database
    selection: Selection
    contains: str | None = None
    dry_run: bool = False

    def run(self) -> Iterator[Finding]:
        conflicts = _conflicts_by_event(self.database, self.selection.sources)
        yield from self._events(conflicts)
        yield from self._refusals()
        if not self.dry_run:
            drop_late_conflicts(self.database, self.selection.sources)

    def _events(self, conflicts: dict[str, list[str]]) -> Iterator[Finding]:
        # Conflicts are listed too, because one may outlast its event, or alone match a filter.
        selection = replace(self.selection, states=self.selection.states or tuple(State))
        taken: set[str] = set()
        for record in search.find(self.database, selection):
            key = _key_of_event(record)
            if record.erased or key in taken:
                continue
            beside = conflicts.get(key, [])
            if record.state is not State.CONFLICT:
                finding = self._take(record, beside, [key, *beside])
            elif not self.selection.states and (event := self._unerased(key)):
                finding = self._take(event, beside, [key, *beside])
            else:
                finding = self._take(record, [], [record.key])
            if finding:
                if beside and finding.record and finding.record.key == key:
                    taken.add(key)
                yield finding

    def _unerased(self, key: str) -> Record | None:
        with self.database.connect() as connection:
            record = erasure.summary(connection, key)
        return None if record is None or record.erased else record

    def _take(self, record: Record, conflicts: list[str], to_search: list[str]) -> Finding | None:
        is_conflict = record.state is State.CONFLICT
        try:
            if not self._has_text(to_search):
                return None
            if not (self.dry_run or self._erase(record.key, conflicts)):
                return None
        except InProgress as error:
            return Finding(Fate.RUNNING, record, error)
        except Unreadable as error:
            return Finding(Fate.UNREADABLE, record, error)
        return Finding(Fate.CONFLICT if is_conflict else Fate.EVENT, record)

    def _has_text(self, keys: list[str]) -> bool:
        text = self.contains
        if text is None or not self._about_the_text.isdisjoint(keys):
            return True
        return any(holds(stored, text) for key in keys for stored in self._texts(key))

    @cached_property
    def _about_the_text(self) -> set[str]:
        """The keys of events that have the text as a reference, which outlasts their payloads."""
        selection = replace(self.selection, about=self.contains, states=tuple(State))
        return {record.key for record in search.find(self.database, selection)}

    def _texts(self, key: str) -> list[str]:
        with self.database.connect() as connection:
            content, errors = erasure.content_and_errors(connection, key)
            reply = replies.find(connection, key)
        if reply:
            head, _, body = reply.decode(errors="replace").partition("\n")
            errors += [head, body]
        return [content.payload, _as_lines(content.headers), *errors] if content else errors

    def _erase(self, key: str, conflicts: list[str]) -> bool:
        """Returns ``False`` if it is erased or gone already. Raises :class:`InProgress`."""
        with self.database.connect() as connection, connection.lock(key):
            record = erasure.summary(connection, key)
            if record is None or record.erased:
                return False
            if record.state is State.CONFLICT:
                removal.drop_conflict(connection, key)
                return True
            transitions.end(record, State.DISCARDED if record.state in UNFINISHED else record.state)
            with events.changing(connection, record):
                # The version rises, so an attempt that has read the payload can store no failure.
                events.save(connection, record)
                erasure.empty(connection, key, conflicts)
        return True

    def _refusals(self) -> Iterator[Finding]:
        selection = self.selection
        if selection.types or selection.states:  # a refused request has neither
            return
        with self.database.connect() as connection:
            keys = erasure.refusal_keys(connection, selection.sources)
        yield from filter(None, map(self._take_refusal, keys))

    def _take_refusal(self, key: str) -> Finding | None:
        with self.database.connect() as connection:
            try:
                request = erasure.refusal(connection, key)
            except Unreadable as error:
                return Finding(Fate.UNREADABLE, error=error)
            if not (request and self._covers(request)):
                return None
            if not self.dry_run:
                with connection.transaction():
                    kept_refusals.drop(connection, [key])
        return Finding(Fate.REFUSAL)

    def _covers(self, request: KeptRequest) -> bool:
        """Whether the filters match a kept request. It was never parsed, so we search its text."""
        chosen, body = self.selection, request.body.decode(errors="replace")
        text = "\n".join([request.tenant or "", request.url, _as_lines(request.headers), body])
        return (
            chosen.spans(request.received_at)
            and (
                chosen.tenant in (None, request.tenant)
                or (request.tenant is None and names(text, str(chosen.tenant)))
            )
            and (not chosen.ids or any(names(text, each) for each in chosen.ids))
            and (chosen.about is None or names(text, chosen.about))
            and (self.contains is None or holds(text, self.contains))
        )


def check_texts(**given: object) -> None:
    """Refuse empty text. It would match everything, and probably comes from an unset variable."""
    for name, text in given.items():
        if text is not None and not (isinstance(text, str) and text.strip()):
            raise ValueError(f"{name} must be text that is not empty, not {text!r}.")


def erase(
    database: Database,
    sources: Mapping[str, SourceConfig],
    selection: Selection,
    contains: str | None,
) -> int:
    """Erases all that it can, and only then raises for what it could not."""
    leave_session(database, "hooks.erase()")
    if selection.about:
        indexing.catch_up(database, [sources[name] for name in selection.sources])
    erased, left = 0, defaultdict[Fate, list[Exception]](list)
    for finding in Eraser(database, selection, contains).run():
        erased += finding.fate is Fate.EVENT
        if finding.error:
            left[finding.fate].append(finding.error)
    done = f"Erased {counted(erased, 'event')}, but"
    if errors := left[Fate.UNREADABLE]:
        raise WebhooksError(f"{done} could not search {counted(len(errors), 'row')}. {errors[0]}")
    if selection.about and (problems := indexing.problems(database, selection.sources)):
        raise WebhooksError(f"{done} there may be more. {' '.join(problems)}")
    if errors := left[Fate.RUNNING]:
        raise InProgress(f"{done} not the {len(errors):,} running right now. Call it again.")
    return erased


def drop_late_conflicts(database: Database, sources: Sequence[str]) -> None:
    """Delete the conflicts of erased events.

    One may arrive while its event is being erased, and a process of release 0.1.0 keeps them all.
    """
    conflicts = _conflicts_by_event(database, sources)
    with database.connect() as connection:
        for key, seen in events.glances(connection, list(conflicts)).items():
            if seen.erased:
                with connection.transaction():
                    erasure.drop_conflicts(connection, conflicts[key])


def _conflicts_by_event(database: Database, sources: Sequence[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for each in search.find(database, Selection(sources=tuple(sources), states=(State.CONFLICT,))):
        found[_key_of_event(each)].append(each.key)
    return found


def _key_of_event(record: Record) -> str:
    if record.state is State.CONFLICT:
        return event_key(record.source, record.tenant, record.id)
    return record.key


def _as_lines(headers: dict[str, str]) -> str:
    lines = "\n".join(f"{name}: {value}" for name, value in headers.items())
    # WSGI reads a header's bytes as Latin-1, though senders write UTF-8.
    return f"{lines}\n{lines.encode('latin-1', 'replace').decode(errors='replace')}"
