"""For providers whose distinct events can differ only in fields that are not signed."""

from abc import abstractmethod
from typing import Any

from .base import Provider


class UnsignedDetails(Provider):
    """A copy with new details is kept as a conflict.

    It never runs, because anyone who has captured the event could have written those details.
    """

    @abstractmethod
    def unsigned_details(self, payload: Any) -> dict[str, Any]:
        """The fields outside :meth:`content` that a person should see if they are new."""
