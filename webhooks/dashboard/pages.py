"""The dashboard's routes."""

from collections.abc import Callable
from typing import Any

from flask import Blueprint, request

from ..blueprint import Webhooks
from ..model.records import State
from . import actions, first_event, notices, overview
from .event_pages import EventPages
from .problems import Problems
from .rendering import render
from .source_pages import SourcePages


class Dashboard(Blueprint):
    """Pages on which to see what arrived, read why it failed, and replay it.

    :param hooks: Whose events to show.
    :param authorize: Called without arguments on every request. ``True`` lets it in, a response
        (such as a redirect to a login page) is sent, and anything else gives 403.
    """

    def __init__(self, hooks: Webhooks, *, authorize: Callable[[], object]) -> None:
        super().__init__(f"{hooks.name}_dashboard", __name__, static_folder="static")
        self._runtime = hooks._runtime
        Problems(self._runtime, self._page).guard(self, authorize)
        self.add_url_rule("/", "overview", self._overview)
        EventPages(self._runtime, self._page).add_to(self)
        SourcePages(self._runtime, self._page).add_to(self)
        self._buttons = actions.Buttons(self._runtime, self._page)
        self._buttons.add_to(self)

    def _page(self, template: str, **context: Any) -> str:
        context["offered"] = self._buttons.offered
        return render(template, notice=notices.take(), states=list(State), **context)

    def _overview(self) -> str:
        runtime, asked = self._runtime(), request.args.get("range", "")
        chosen = asked if asked in overview.RANGES else "24h"
        shown = overview.overview(runtime, overview.RANGES[chosen])
        sources = runtime.sources
        if not shown["counts"].total():
            return self._page("empty", starts=first_event.starts(runtime), **shown)
        providers = {name: type(source.provider).__name__ for name, source in sources.items()}
        return self._page(
            "overview", providers=providers, ranges=overview.RANGES, range=chosen, **shown
        )
