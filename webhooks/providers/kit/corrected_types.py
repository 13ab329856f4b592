"""For providers that an earlier release gave an empty or too broad type for some events."""

from abc import abstractmethod
from typing import Any

from .base import Provider


class CorrectedTypes(Provider):
    """Keeps the earlier release's digests, and the handlers that were written for its types."""

    @abstractmethod
    def former_type(self, event_type: str) -> str:
        """What the earlier release called events of this type. Its handlers still match."""

    def type_in_digest(self, event_type: str, payload: Any) -> str:
        """The type that the earlier release gave this event. Stored, so it can never change."""
        return self.former_type(event_type)
