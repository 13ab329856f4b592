"""An event as a handler sees it."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic

from .credentials import Secret, is_credential, storable

# The default lets a bare `Event` pass a strict type check. `typing` has defaults from Python 3.13,
# and type checkers know `typing_extensions` without its being installed.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Data = TypeVar("Data", covariant=True, default=Any)
else:
    from typing import TypeVar

    Data = TypeVar("Data", covariant=True)

# Outside APIs remember the keys made from this, so it can never change.
_IDEMPOTENCY_NAMESPACE = uuid.UUID("6f0c1f0e-5b1d-4c52-9a57-3f6d2f4b8e11")


class Headers(Mapping[str, str]):
    """Read-only HTTP headers, looked up without regard to case."""

    def __init__(self, headers: Mapping[str, str] | Iterable[tuple[str, str]] = ()) -> None:
        pairs = headers.items() if isinstance(headers, Mapping) else headers
        self._values = {name.title(): value for name, value in pairs}

    def __getitem__(self, name: str) -> str:
        return self._values[name.title()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        plain = storable(self)
        shown = {
            name: value if name in plain and not is_credential(name, value) else Secret(value)
            for name, value in self.items()
        }
        return f"Headers({shown!r})"


@dataclass(frozen=True, kw_only=True)
class Event(Generic[Data]):
    """One event. Each handler gets its own copy of ``payload`` and ``data``.

    ``Event[Invoice]`` is what a handler with ``model=Invoice`` gets. In a bare ``Event``,
    ``data`` is ``Any``.
    """

    #: The provider's ID for the event.
    id: str
    #: Such as ``payment_intent.succeeded``; empty if the provider names none.
    type: str
    #: The name of the source that received it.
    source: str
    #: The account it belongs to, on a source with tenants.
    tenant: str | None
    #: Opaque, stable and unique among all sources and tenants.
    key: str
    #: The event, parsed. For an event that came in a batch, only its own part of the body.
    payload: Any = field(repr=False, hash=False)
    #: ``payload`` as JSON text, with each number as it was sent. For exact amounts, read it with
    #: ``json.loads(event.payload_json, parse_float=Decimal)``. By default, made from ``payload``.
    payload_json: str = field(default="", repr=False, compare=False)
    #: The resource it is about, such as Stripe's ``data.object``; else the payload. Under
    #: ``model=``, an instance of the model.
    data: Data = field(repr=False, hash=False)
    #: The first delivery's headers, less credentials.
    headers: Mapping[str, str] = field(repr=False, hash=False)
    #: When it happened, if the provider says so. It has a time zone.
    occurred_at: datetime | None
    #: When it first arrived. It has a time zone.
    received_at: datetime
    #: 1 on the first attempt.
    attempt: int
    _intent: str | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not self.payload_json:
            # An event made in a user's test may hold what JSON cannot, such as a date.
            text = json.dumps(self.payload, separators=(",", ":"), default=str, skipkeys=True)
            object.__setattr__(self, "payload_json", text)

    def idempotency_key(self, label: str) -> str:
        """A UUID to pass to an outside API, the same on every retry and replay.

        It is made from the source, the tenant, ``label`` and the handler's ``once`` key, or else
        the event ID. Give each outside call its own label.
        """
        name = json.dumps([self.source, self.tenant, label, self._intent or self.id])
        return str(uuid.uuid5(_IDEMPOTENCY_NAMESPACE, name))


@dataclass(frozen=True, kw_only=True)
class StoredEvent(Event):
    """An :class:`Event` and what has become of it, as :meth:`Webhooks.events` found it.

    Once it is pruned or erased, ``payload`` and ``data`` are ``None`` and ``headers`` is empty.
    """

    #: ``pending``, ``failed``, ``dead``, ``done``, ``ignored``, ``discarded`` or ``conflict``.
    state: str
    #: How many attempts have begun.
    attempts: int
    #: Each handler's outcome, by its name: ``pending``, ``failed``, ``retry``, ``gave up``,
    #: ``succeeded``, ``repeat`` (skipped by ``once=``) or ``stale`` (skipped by ``latest=``).
    handlers: Mapping[str, str] = field(hash=False)


def digest(*parts: str | None) -> str:
    """One SHA-256, in hex, for several texts. No two lists of texts share an encoding."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def key_prefix(event_id: str) -> str:
    """The start of the key of every event with this ID.

    It lets the unique index on keys find events by their ID too.
    """
    return digest(event_id)[:16]


def event_key(source: str, tenant: str | None, event_id: str, *variant: str) -> str:
    """The stored identity of an event. Changing it would forget every event seen so far."""
    return key_prefix(event_id) + digest(source, tenant, event_id, *variant)[:48]


def is_key(text: object) -> bool:
    """Whether ``text`` has the form of a digest, as an event's key does."""
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{64}", text) is not None
