"""The dashboard's routes."""

from collections.abc import Callable
from typing import Any

from flask import Blueprint, abort, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import NotFound

from ..blueprint import Webhooks
from ..errors import ConfigurationError
from ..model.events import event_key, is_key
from ..model.logs import log
from ..model.records import Record, Selection, State
from ..store import search
from ..store.database import DATABASE_ERRORS
from ..store.dialects import describe
from . import access, actions, first_event, notices, overview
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
        self._buttons = actions.Buttons(self._runtime, self._page)
        self._buttons.add_to(self)
        self.register_error_handler(NotFound, self._not_found)
        for kind in (*DATABASE_ERRORS, ConfigurationError):
            self.register_error_handler(kind, self._unavailable)

    def _page(self, template: str, **context: Any) -> str:
        context["offered"] = self._buttons.offered
        return render(template, notice=notices.take(), states=list(State), **context)

    def _overview(self) -> str:
        runtime, asked = self._runtime(), request.args.get("range", "")
        chosen = asked if asked in overview.RANGES else "24h"
        shown = overview.overview(runtime, overview.RANGES[chosen])
        sources = runtime.sources
        if not shown["counts"].total():
            return self._page("empty", starts=first_event.starts(runtime))
        providers = {name: type(source.provider).__name__ for name, source in sources.items()}
        return self._page(
            "overview", providers=providers, ranges=overview.RANGES, range=chosen, **shown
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
