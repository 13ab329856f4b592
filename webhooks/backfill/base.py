"""What the clients of the providers' event lists have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from ..errors import WebhooksError
from ..providers.kit.base import Delivery, Provider, json_delivery

#: Given an event's ID and type, as the provider would parse them: whether its body is needed.
Wanted = Callable[[str, str], bool]


class ListingFailed(WebhooksError):
    """The provider's list could not be read to its end. The message never holds a credential."""


@dataclass(frozen=True, slots=True)
class Listed:
    """One event from a provider's list."""

    #: The whole JSON body that would have delivered this event alone.
    payload: Any
    #: The time by which the list files it, in UTC. GitHub's payloads have none of their own.
    at: datetime
    #: The headers that the provider needs to parse it.
    headers: Mapping[str, str] = field(default_factory=dict)

    def delivery(self) -> Delivery:
        """The unsigned request, in which the provider finds the delivery's ID and type."""
        return json_delivery(self.payload, self.headers)


def everything(event_id: str, event_type: str) -> bool:
    return True


class EventList(ABC):
    """A provider's list of past events. Threads may share one."""

    #: The provider whose events it lists. A source with another provider cannot use it.
    provider: type[Provider]
    #: How far back the list goes, or ``None`` if the vendor does not say.
    reach: timedelta | None

    @abstractmethod
    def events(
        self, since: datetime, until: datetime, wanted: Wanted = everything
    ) -> Iterator[Listed]:
        """The events from ``since`` to ``until``, both included and both with a time zone.

        It holds one page at a time, and raises :class:`ListingFailed`, perhaps after some events.

        The order is the vendor's, which is mostly newest first and starts again for each account.
        So sort by ``Listed.at``. Of events with the same time, take the one listed later as the
        older. An event may be listed twice.

        A client that needs a further request for each body asks ``wanted`` first, and leaves out
        the event if it says no. The others never ask, so the caller must still filter. ``wanted``
        is not told the tenant, because only the body gives that. Its exceptions pass through.
        """
