"""A source's replies, and which of them answers an event's type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from ..errors import ConfigurationError
from .handlers import runs_later
from .text import wildcard


@dataclass(frozen=True)
class Reply:
    name: str
    function: Callable[[Any], object]
    types: tuple[str, ...]


class Replies:
    """One source's replies. No two of them answer the same type."""

    def __init__(self) -> None:
        # Replaced whole, because requests in other threads may be reading them.
        self.all: tuple[Reply, ...] = ()
        self.types: tuple[str, ...] = ()

    def add(
        self, function: Callable[[Any], object], types: Sequence[str], *, have_actions: bool
    ) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if runs_later(function):
            raise ConfigurationError(
                f"Reply {name!r} is async or a generator, so calling it would not run it. "
                "Make it a plain function."
            )
        for earlier in self.all:
            for ours, theirs in product(types, earlier.types):
                if earlier.function != function and _share_a_type(ours, theirs, have_actions):
                    raise ConfigurationError(
                        f"One type has one reply, but {name!r} answers {ours!r} and "
                        f"{earlier.name!r} answers {theirs!r}."
                    )
        self.all = (*self.all, Reply(name, function, tuple(types)))
        self.types = (*self.types, *types)

    def matching(self, event_type: str, *, have_actions: bool) -> Reply | None:
        for reply in self.all:
            if any(_answers(each, event_type, have_actions) for each in reply.types):
                return reply
        return None


def _answers(pattern: str, event_type: str, have_actions: bool) -> bool:
    names = [event_type, event_type.partition(".")[0]] if have_actions else [event_type]
    return any(map(wildcard(pattern).match, names))


def _share_a_type(first: str, second: str, have_actions: bool) -> bool:
    if _answers(first, second, have_actions) or _answers(second, first, have_actions):
        return True
    if "*" not in first or "*" not in second:
        return False
    # Each wildcard can stand for the other pattern's middle, so only the ends can disagree.
    short_start, long_start = sorted((it.partition("*")[0] for it in (first, second)), key=len)
    short_end, long_end = sorted((it.rpartition("*")[2] for it in (first, second)), key=len)
    return long_start.startswith(short_start) and long_end.endswith(short_end)
