"""The routes that show events: the list, the search, and one event's page."""

from collections.abc import Callable

from flask import Blueprint, Response, abort, redirect, request, url_for
from flask.typing import ResponseReturnValue

from ..model.events import event_key, is_key
from ..model.records import UNFINISHED, Record, Selection, State
from ..operations.export_format import export_line
from ..operations.history import difference, history_of, pretty_payload
from ..runtime import Runtime
from ..store import events, search
from . import listing

_MAX_SHOWN_CHARACTERS = 100_000


class EventPages:
    def __init__(self, runtime: Callable[[], Runtime], page: Callable[..., str]) -> None:
        self._runtime, self._page = runtime, page

    def add_to(self, blueprint: Blueprint) -> None:
        blueprint.add_url_rule("/events", "events", self._events)
        blueprint.add_url_rule("/search", "search", self._search)
        blueprint.add_url_rule("/events/<key>", "event", self._event)
        blueprint.add_url_rule("/events/<key>/download", "download", self._download)

    def _search(self) -> ResponseReturnValue:
        return redirect(url_for(".events", id=request.args.get("q")))

    def _events(self) -> ResponseReturnValue:
        runtime, before = self._runtime(), request.args.get("before", "")
        filters = {name: value for name in listing.FILTERS if (value := request.args.get(name))}
        form = {"filters": filters, "sources": list(runtime.sources), "before": before}
        try:
            records, older = listing.page(runtime, filters, before)
        except ValueError as error:
            return self._page("events", records=[], older="", error=str(error), **form), 400
        return self._page("events", records=records, older=older, error=None, **form)

    def _event(self, key: str) -> ResponseReturnValue:
        record = self._require(key)
        if record.state is State.CONFLICT and (first := self._find(_first_key(record))):
            return redirect(url_for(".event", key=first.key, _anchor="conflicts"))
        history = history_of(self._runtime().database, key) or abort(404)
        record, payload = history.record, pretty_payload(history.record)
        return self._page(
            "event",
            record=record,
            failures=history.failures,
            conflicts=[(each, difference(record, each)) for each in history.conflicts],
            payload=payload[:_MAX_SHOWN_CHARACTERS].splitlines(),
            payload_is_cut=len(payload) > _MAX_SHOWN_CHARACTERS,
            is_unfinished=record.state in UNFINISHED,
        )

    def _download(self, key: str) -> Response:
        found = events.with_content(self._runtime().database, [self._require(key)])
        # The file is named by the event's key, because an ID may hold any character.
        headers = {"Content-Disposition": f"attachment; filename=event-{key[-12:]}.jsonl"}
        line = export_line(next(found, None) or abort(404))
        return Response(f"{line}\n", mimetype="application/x-ndjson", headers=headers)

    def _find(self, key: str) -> Record | None:
        runtime = self._runtime()
        selection = Selection(sources=tuple(runtime.sources), keys=(key,), states=tuple(State))
        return search.oldest(runtime.database, selection) if is_key(key) else None

    def _require(self, key: str) -> Record:
        return self._find(key) or abort(404)


def _first_key(record: Record) -> str:
    return event_key(record.source, record.tenant, record.id)
