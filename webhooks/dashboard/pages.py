"""The dashboard's routes."""

from collections.abc import Callable, Mapping
from typing import Any

from flask import Blueprint, abort, redirect, request, url_for
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import NotFound

from ..blueprint import Webhooks
from ..errors import ConfigurationError
from ..model.events import event_key, is_key
from ..model.logs import log
from ..model.records import Record, Selection, State
from ..operations import retention
from ..store import counts, events, search
from ..store.database import DATABASE_ERRORS
from ..store.dialects import describe
from . import access, actions, overview
from .event_pages import EventPages
from .rendering import render


class Dashboard(Blueprint):
    """Pages on which to see what arrived, read why it failed, and replay it.

    :param hooks: Whose events to show.
    :param authorize: Called without arguments on every request. ``True`` lets it in, a response
        (such as a redirect to a login page) is sent, and anything else gives 403.
    """

    def __init__(self, hooks: Webhooks, *, authorize: Callable[[], object]) -> None:
        super().__init__(f"{hooks.name}_dashboard", __name__, static_folder="static")
        self._runtime = hooks._runtime
        access.require_authorization(self, authorize)
        self.add_url_rule("/", "overview", self._overview)
        EventPages(self._runtime, self._page).add_to(self)
        self.add_url_rule("/events/<key>/replay", "replay", self._replay, methods=["POST"])
        self.add_url_rule("/events/<key>/discard", "discard", self._discard, methods=["POST"])
        self.add_url_rule(
            "/events/<key>/replay-alike", "replay_alike", self._replay_alike, methods=["POST"]
        )
        self.register_error_handler(NotFound, self._not_found)
        for kind in (*DATABASE_ERRORS, ConfigurationError):
            self.register_error_handler(kind, self._unavailable)

    def _page(self, template: str, **context: Any) -> str:
        return render(template, notice=actions.notice(request.args), states=list(State), **context)

    def _overview(self) -> str:
        runtime, asked = self._runtime(), request.args.get("range", "")
        chosen = asked if asked in overview.RANGES else "24h"
        shown = overview.overview(runtime, overview.RANGES[chosen])
        sources = runtime.sources
        if not shown["counts"].total():
            urls = {
                name: request.root_url.rstrip("/")
                + runtime.path(name, "TENANT" if callable(source.secret) else None)
                for name, source in sources.items()
            }
            return self._page("empty", urls=urls, command=runtime.name)
        providers = {name: type(source.provider).__name__ for name, source in sources.items()}
        return self._page(
            "overview", providers=providers, ranges=overview.RANGES, range=chosen, **shown
        )

    def _replay(self, key: str) -> ResponseReturnValue:
        report = actions.replay(self._runtime(), self._require(key))
        return _report(actions.tally([report]), key)

    def _discard(self, key: str) -> ResponseReturnValue:
        record = self._require(key)
        results = actions.tally(retention.discard(self._runtime().database, [record]))
        remains = self._find(_first_key(record))
        return _report(results, remains.key if remains else None)

    def _replay_alike(self, key: str) -> ResponseReturnValue:
        """Replay every event whose handler failed with the same error as this event's."""
        runtime, source, handler = (
            self._runtime(),
            self._require(key).source,
            request.form["handler"],
        )
        with runtime.database.connect() as connection:
            failures = [it for it in events.failures_of(connection, key) if it.handler == handler]
        if not failures:  # it has succeeded since the page was shown
            return _report({"skipped": 1})
        return _report(
            actions.replay_group(runtime, counts.Cause(source, handler, failures[0].cause))
        )

    def _find(self, key: str) -> Record | None:
        runtime = self._runtime()
        selection = Selection(sources=tuple(runtime.sources), keys=(key,), states=tuple(State))
        return search.oldest(runtime.database, selection) if is_key(key) else None

    def _require(self, key: str) -> Record:
        return self._find(key) or abort(404)

    def _not_found(self, error: Exception) -> ResponseReturnValue:
        detail = "It may have been pruned, or its conflict discarded."
        return self._page("problem", title="There is no such event", detail=detail), 404

    def _unavailable(self, error: Exception) -> ResponseReturnValue:
        log.error("The dashboard cannot reach the events: %s", describe(error))
        return self._page("problem", title="The events cannot be read", detail=describe(error)), 503


def _first_key(record: Record) -> str:
    """The key of the original event, even if ``record`` is one of its conflicts."""
    return event_key(record.source, record.tenant, record.id)


def _report(results: Mapping[str, Any], key: str | None = None) -> ResponseReturnValue:
    url = url_for(".event", key=key, **results) if key else url_for(".overview", **results)
    return redirect(url, 303)
