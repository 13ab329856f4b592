"""The object on which users register handlers."""

from collections.abc import Callable
from typing import TypeVar

from ..errors import ConfigurationError
from ..model.events import Event
from ..model.handlers import Handlers, KeyOfEvent

F = TypeVar("F", bound=Callable[[Event], object])


class Source:
    """One sender's URL and handlers. :meth:`Webhooks.source` makes it."""

    def __init__(self, name: str, handlers: Handlers) -> None:
        self.name = name
        self._handlers = handlers

    def on(
        self,
        *types: str,
        name: str | None = None,
        once: KeyOfEvent | None = None,
        latest: KeyOfEvent | None = None,
    ) -> Callable[[F], F]:
        """Register ``handler(event)`` for events of these types, and return it unchanged.

        :param types: ``*`` is the only wildcard.
        :param name: Its success is recorded under this. Default: the function's name, so pass
            the old one when you rename the function.
        :param once: A function of the event. Of events that it gives one key, the handler runs
            for the first only. ``None`` for a key leaves only the event ID to count.
        :param latest: A function of the event. Events that it gives one key run one at a time,
            and one that occurred before another that has been handled is skipped as stale.
        """
        if not types or not all(isinstance(each, str) for each in types):
            raise ConfigurationError(
                'Give on() the types to handle: @source.on("invoice.paid"), or "*" for all.'
            )
        for option, key in {"once": once, "latest": latest}.items():
            if key is not None and not callable(key):
                raise ConfigurationError(f"{option}= must be a function of the event, not {key!r}.")

        def register(function: F) -> F:
            self._handlers.add(function, types, name, once, latest)
            return function

        return register
