"""The object on which users register handlers."""

from collections.abc import Callable
from typing import TypeVar

from .errors import ConfigurationError
from .events import Event
from .handlers import Handlers

F = TypeVar("F", bound=Callable[[Event], object])


class Source:
    """One sender's URL and handlers. :meth:`Webhooks.source` makes it."""

    def __init__(self, name: str, handlers: Handlers) -> None:
        self.name = name
        self._handlers = handlers

    def on(self, *types: str, name: str | None = None) -> Callable[[F], F]:
        """Register ``handler(event)`` for events of these types, and return it unchanged.

        :param types: ``*`` is the only wildcard.
        :param name: Its success is recorded under this. Default: the function's name, so pass
            the old one when you rename the function.
        """
        if not types or not all(isinstance(each, str) for each in types):
            raise ConfigurationError(
                'Give on() the types to handle: @source.on("invoice.paid"), or "*" for all.'
            )

        def register(function: F) -> F:
            self._handlers.add(function, types, name)
            return function

        return register
