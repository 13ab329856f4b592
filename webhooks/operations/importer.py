"""Storing and running the events in a file: our exports, or a provider's own JSON."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

from ..errors import CallbackFailed, NotAnEvent
from ..model.exact_json import plain
from ..model.records import Origin, Record, Selection, State
from ..model.verdicts import Report, Verdict
from ..providers.kit.base import MissingEventHeader
from ..receiving.arrivals import Arrival, arrivals_in
from ..receiving.former_ids import under_stored_ids
from ..receiving.inbox import Inbox, is_conflict
from ..running.failures import summary
from ..running.plans import Plan
from ..running.source import Source
from ..store import removal, search
from .export_format import is_export, read_export
from .json_stream import Broken, Document
from .replay import replay_each
from .signer import composed

_EVENTS_A_COMMIT = 200
_CHARACTERS_A_COMMIT = 4_000_000
_LIST_FIELDS = {"object", "data", "has_more", "url", "next_page_url", "previous_page_url"}


class _Candidate(NamedTuple):
    arrival: Arrival
    #: As it would be stored, if it is new.
    record: Record
    #: The earliest time at which it is known to have existed.
    since: datetime | None


@dataclass(frozen=True)
class Importer:
    inbox: Inbox
    sources: Mapping[str, Source]
    selection: Selection
    #: The source whose provider wrote the file, if the file is not an export.
    source: Source | None
    plan: Plan
    #: Also take events that may have run before their IDs were pruned.
    admit_old: bool
    dry_run: bool

    def run(self, documents: Iterable[Document | Broken]) -> Iterator[Report | Broken]:
        waiting: list[_Candidate] = []
        size = 0
        for each in self._candidates(documents):
            if not isinstance(each, _Candidate):
                yield each
                continue
            waiting.append(each)
            size += len(each.record.content.payload) if each.record.content else 0
            if len(waiting) >= _EVENTS_A_COMMIT or size > _CHARACTERS_A_COMMIT:
                yield from self._store_and_run(waiting)
                waiting, size = [], 0
        yield from self._store_and_run(waiting)

    def _candidates(
        self, documents: Iterable[Document | Broken]
    ) -> Iterator[_Candidate | Report | Broken]:
        for document in documents:
            if isinstance(document, Broken):
                yield document
                continue
            for value in listed(document.value):
                try:
                    yield from self._chosen(value)
                except NotAnEvent as error:
                    yield Broken(document.line, str(error))
                except CallbackFailed as error:
                    yield Broken(document.line, f"{error} {summary(error.__cause__ or error)}")

    def _chosen(self, value: Any) -> Iterator[_Candidate | Report]:
        found: list[tuple[Arrival, Record, datetime | None]]
        if is_export(value):
            arrival, state = read_export(value, self.sources)
            found = [(arrival, replace(arrival.record(), state=state), arrival.received_at)]
        else:
            # It has no time of arrival, so --since and --until go by when it occurred.
            found = [
                (
                    it,
                    replace(it.record(), received_at=it.parsed.occurred_at or it.received_at),
                    it.parsed.occurred_at,
                )
                for it in self._providers_own(value)
            ]
        for arrival, as_filed, since in found:
            arrival.only_handler = self.plan.handler
            if arrival.origin is not Origin.MARKED:
                arrival.origin = Origin.FILE_IN_PART if self.plan.handler else Origin.FILE
            if self.selection.matches(as_filed):
                yield _Candidate(arrival, arrival.first_record(), since)
            else:
                yield Report(as_filed, Verdict.LEFT_OUT)

    def _providers_own(self, value: Any) -> list[Arrival]:
        source, tenant = self.source, self.selection.tenant
        if source is None:
            raise NotAnEvent("it is not from an export; name the provider's source with --source")
        if callable(source.secret) and not source.secrets(tenant):
            raise NotAnEvent(f"source {source.name!r} needs a --tenant that it has a secret for")
        delivery = composed(source.provider, value)
        try:
            arrivals = arrivals_in(source, delivery, tenant if callable(source.secret) else None)
        except MissingEventHeader as error:
            raise NotAnEvent(f"{error}: only `send --id` can add it") from None
        # A tenant that comes from a header is lost in a file, and the event would pass for new.
        unowned = tuple(it.parsed.id for it in arrivals if source.tenant and it.tenant is None)
        namesakes = Selection(sources=(source.name,), ids=unowned)
        for record in search.find(self.inbox.database, namesakes) if unowned else ():
            if record.tenant is not None:
                raise NotAnEvent(f"it names no tenant, but its ID is stored for {record.tenant!r}")
        return list(under_stored_ids(self.inbox.database, arrivals))

    def _store_and_run(self, candidates: list[_Candidate]) -> Iterator[Report]:
        if not candidates:
            return
        known = self._stored(candidates)
        with self.inbox.database.connect() as connection:
            horizons = {} if self.admit_old else removal.horizons_of(connection)
        admitted = []
        for each in candidates:
            horizon = horizons.get(each.record.source)
            may_have_run = horizon and not (each.since and each.since > horizon)
            if may_have_run and each.record.key not in known:
                detail = "it is older than IDs that were pruned, so it may have run; use --force"
                yield Report(each.record, Verdict.TOO_OLD, detail)
            else:
                admitted.append(each)
        if self.dry_run:
            conflicts = [self._would_conflict(each, known) for each in admitted]
        else:
            receipts = self.inbox.admit([each.arrival for each in admitted])
            conflicts = [receipt.verdict is Verdict.CONFLICT for receipt in receipts]
            known = self._stored(admitted)
        runnable = []
        for each, differs in zip(admitted, conflicts, strict=True):
            record = known.get(each.record.key, each.record)
            if differs:
                detail = "another event has this ID and different content"
                yield Report(replace(record, state=State.CONFLICT), Verdict.CONFLICT, detail)
            else:
                runnable.append((record, each.record.content))
        records, spares = [it for it, _ in runnable], {it.key: spare for it, spare in runnable}
        dispatcher = self.inbox.dispatcher
        yield from replay_each(dispatcher, self.sources, records, self.plan, self.dry_run, spares)

    def _would_conflict(self, each: _Candidate, known: Mapping[str, Record]) -> bool:
        first = known.get(each.record.key)
        if first is None or first.digest == each.record.digest:
            return False
        with self.inbox.database.connect() as connection:
            return is_conflict(connection, each.arrival, first)

    def _stored(self, candidates: list[_Candidate]) -> dict[str, Record]:
        keys = tuple(each.record.key for each in candidates)
        selection = Selection(sources=tuple(self.sources), keys=keys)
        found = search.find(self.inbox.database, selection) if keys else ()
        return {record.key: record for record in found}


def listed(value: Any) -> list[Any]:
    """The events in a page of Stripe's list API, oldest first; any other value stands alone."""
    is_page = isinstance(value, dict) and value.keys() <= _LIST_FIELDS
    if not (is_page and isinstance(value.get("data"), list)):
        return [value]
    events: list[Any] = value["data"]
    times: list[Any] = [
        event.get("created") if isinstance(event, dict) else None for event in events
    ]
    comparable = {type(plain(time)) for time in times} in ({int}, {str})
    if not comparable:
        return events
    # Where the times do not tell, a page that is Stripe's own has the newest first.
    is_reversed = value.get("object") == "list" if times[0] == times[-1] else times[0] > times[-1]
    return events[::-1] if is_reversed else events
