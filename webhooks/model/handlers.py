"""A source's handlers, and which of them an event's type calls for."""

import inspect
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass

from ..errors import ConfigurationError
from .events import Event
from .text import wildcard
from .typed import Model

MAX_HANDLER_NAME_LENGTH = 200

KeyOfEvent = Callable[[Event], object]


@dataclass(frozen=True)
class Handler:
    name: str
    function: Callable[[Event], object]
    types: tuple[str, ...]
    patterns: tuple[re.Pattern[str], ...]
    once: KeyOfEvent | None
    latest: KeyOfEvent | None
    order: KeyOfEvent | None
    #: In seconds. ``None`` leaves it to ``WEBHOOKS_HANDLER_TIMEOUT``.
    timeout: float | None
    model: Model | None


def runs_later(function: Callable[..., object]) -> bool:
    """Whether calling ``function`` would only make a coroutine or a generator."""
    checks = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return any(check(each) for check in checks for each in (function, type(function).__call__))


def require_finished(returned: object, who: str) -> None:
    """Refuse a coroutine or a generator, whose work would be recorded and never done."""
    if isinstance(returned, Coroutine):
        returned.close()
    if isinstance(returned, Awaitable | Generator | AsyncGenerator):
        raise TypeError(f"{who} returned an awaitable or a generator, whose work has not run")


class Handlers:
    """One source's handlers, in the order in which they were registered."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.by_name: dict[str, Handler] = {}
        #: By name, the handlers for which we have logged that ``latest=`` has nothing to go by.
        self.warned: dict[str, object] = {}

    def add(
        self,
        function: Callable[[Event], object],
        types: Sequence[str],
        name: str | None,
        once: KeyOfEvent | None,
        latest: KeyOfEvent | None,
        order: KeyOfEvent | None,
        timeout: float | None,
        model: Model | None,
    ) -> None:
        name = getattr(function, "__name__", None) if name is None else name
        if not isinstance(name, str) or not 0 < len(name) <= MAX_HANDLER_NAME_LENGTH:
            raise ConfigurationError(
                f"Handler {function!r} needs a name of 1 to {MAX_HANDLER_NAME_LENGTH} characters: "
                "pass name=."
            )
        if runs_later(function):
            raise ConfigurationError(
                f"Handler {name!r} is async or a generator, so calling it would not run it. "
                "Make it a plain function."
            )
        patterns = tuple(map(wildcard, types))
        if earlier := self.by_name.get(name):
            if earlier.function != function:
                raise ConfigurationError(
                    f"Source {self._source!r} already has a handler named {name!r}. Success is "
                    "recorded by name, so rename one or pass name=."
                )
            before = (earlier.once, earlier.latest, earlier.order, earlier.timeout, earlier.model)
            if before != (once, latest, order, timeout, model):
                raise ConfigurationError(
                    f"Handler {name!r} is registered twice with different once= or latest=, "
                    "or another order=, timeout= or model=. Give all its types to one on(), or "
                    "each registration its own name=."
                )
            types, patterns = [*earlier.types, *types], patterns + earlier.patterns
        handler = Handler(
            name, function, tuple(types), patterns, once, latest, order, timeout, model
        )
        # Replaced whole, because requests in other threads may be reading it.
        self.by_name = {**self.by_name, name: handler}

    def matching(self, types: Sequence[str]) -> list[str]:
        """The names of the handlers for an event that goes by any of ``types``."""
        return [
            handler.name
            for handler in self.by_name.values()
            if any(pattern.match(each) for pattern in handler.patterns for each in types)
        ]
