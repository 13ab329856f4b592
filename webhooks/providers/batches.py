"""Senders that put many events in one request."""

from collections.abc import Callable
from typing import Any

from ..errors import NotAnEvent
from .base import Defect, ParsedEvent


def each_of(elements: Any, parse: Callable[[Any], ParsedEvent]) -> list[ParsedEvent | Defect]:
    """Parse each element on its own, so that one that is not an event holds up no other."""
    if not isinstance(elements, list):
        raise NotAnEvent("the body holds no list of events")
    events: list[ParsedEvent | Defect] = []
    for element in elements:
        try:
            events.append(parse(element))
        except NotAnEvent as error:
            events.append(Defect(element, str(error)))
    return events
