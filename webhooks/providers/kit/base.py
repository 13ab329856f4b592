"""What every provider is: it verifies, it parses and, for ``send`` and tests, it signs."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, Self
from urllib.parse import unquote_to_bytes

from ...errors import CannotSign, InvalidSignature, NotAnEvent
from ...model import exact_json
from ...model.credentials import bare_url
from ...model.events import Headers

MIB = 1024 * 1024
MAX_BATCH = 10_000
MAX_FORM_FIELDS = 10_000
MAX_NESTING = 100

# It ends before a percent sign, so it never cuts an escape in two.
_STRETCH = re.compile(r".{1,65536}[^%]*", re.DOTALL)


class TooManyEvents(NotAnEvent):
    def __str__(self) -> str:
        return f"the batch has too many events; the limit is {MAX_BATCH:,}"


class MissingEventHeader(NotAnEvent):
    """Raise in ``Provider.parse`` when the header with the event's ID or type is missing."""


@dataclass(frozen=True)
class Delivery:
    """One HTTP request from a provider."""

    #: The raw bytes, as signed.
    body: bytes
    #: Looked up without regard to case.
    headers: Mapping[str, str] = field(default_factory=Headers)
    #: The public URL, with the raw query.
    url: str = ""
    method: str = "POST"
    #: When it arrived, in Unix seconds.
    now: float = field(default_factory=lambda: time.time())

    def __post_init__(self) -> None:
        if not isinstance(self.headers, Headers):
            object.__setattr__(self, "headers", Headers(self.headers))

    def __repr__(self) -> str:
        """Leaves out the query, the headers' values and the body, which may hold credentials."""
        return (
            f"<Delivery {self.method} {bare_url(self.url)!r} of {len(self.body):,} bytes, "
            f"with headers {list(self.headers)}>"
        )

    @cached_property
    def json(self) -> Any:
        """The body parsed as JSON, whatever its content type says."""
        return load_json(self.body)

    @cached_property
    def form(self) -> list[tuple[str, str]]:
        """The body parsed as URL-encoded fields, blank ones included."""
        if self.body.count(b"&") >= MAX_FORM_FIELDS:
            raise NotAnEvent(f"the body is not a form of at most {MAX_FORM_FIELDS:,} fields")
        try:
            fields = [each.partition("=") for each in self.body.decode().split("&") if each]
        except ValueError as error:
            raise NotAnEvent(f"the body is not a form: {error}") from None
        return [(_unquote(name), _unquote(value)) for name, _, value in fields]

    def header(self, name: str) -> str:
        """A header that verification needs. Without it the request is refused, by its name."""
        if value := self.headers.get(name):
            return value
        raise InvalidSignature(f"the {name} header is missing")

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        return replace(self, headers=Headers([*self.headers.items(), *headers.items()]))


@dataclass(frozen=True)
class ParsedEvent:
    """One event that a provider found in a delivery."""

    #: The same on every redelivery, and on no other event.
    id: str
    type: str
    #: Anything that JSON can hold.
    payload: Any
    occurred_at: datetime | None = None


@dataclass(frozen=True)
class Defect:
    """An element of a batch that is not an event."""

    payload: Any
    reason: str


@dataclass(frozen=True)
class Answer:
    """An HTTP response to a sender."""

    status: int = 200
    body: bytes = b""
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)


class Provider(ABC):
    """A sender's conventions. A subclass needs only :meth:`verify` and :meth:`parse`."""

    #: The default for a source's ``on_conflict``.
    on_conflict: Literal["reject", "acknowledge"] = "reject"
    #: The default for ``WEBHOOKS_MAX_BODY_BYTES``.
    max_body_bytes: int = 5 * MIB

    # Names with an underscore serve the built-in providers and may change.
    accepted_http_methods: tuple[str, ...] = ("POST",)
    signature_covers_url = False
    credential_header_names: tuple[str, ...] = ()
    #: Whether a handler for ``issues`` also gets ``issues.opened``.
    event_types_have_actions = False
    #: Where the sender names the account, for ``send`` and ``testing.deliver``.
    _tenant_header: str | None = None

    @abstractmethod
    def verify(self, delivery: Delivery, secret: str) -> bool:
        """Whether ``secret`` signed ``delivery``. Anything but ``True`` refuses it with 401.

        It is called with each of the source's secrets in turn. Raise :class:`InvalidSignature`
        to give a cause.
        """

    @abstractmethod
    def parse(self, delivery: Delivery) -> Sequence[ParsedEvent | Defect]:
        """A list of the events in a verified delivery. Raise :class:`NotAnEvent` for a 400."""

    def data(self, payload: Any) -> Any:
        """The resource that an event is about, for ``event.data``. Default: the payload."""
        return payload

    def content(self, payload: Any) -> Any:
        """The part of a payload that no honest redelivery changes. Default: all of it."""
        return payload

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        """``delivery`` with its signature. Only ``send`` and ``testing.deliver`` need this."""
        raise CannotSign(f"{type(self).__name__} has no sign() method.")

    def check_secret_format(self, secret: str) -> None:
        """Raise ``ValueError`` if ``secret`` can never verify. The message must not quote it."""
        return None

    def answer_unsigned_handshake(self, delivery: Delivery, secret: str) -> Answer | None:
        """Answer a handshake that comes unsigned. Called before ``verify``."""
        return None

    def answer_verified_handshake(self, delivery: Delivery, secret: str) -> Answer | None:
        """Answer a handshake that ``secret`` has just verified."""
        return None

    def signed_token_and_digest(self, delivery: Delivery) -> tuple[str, str] | None:
        """Where the signature does not protect the event: a signed token, and the event's digest.

        A token that comes back with another digest is refused.
        """
        return None

    def adapt_usual_answer(self, usual: Answer) -> Answer:
        """Change the status or body where this sender needs another."""
        return usual

    def has_equivalent_content(self, first: Any, second: Any) -> bool:
        """A second opinion on two payloads whose ``content`` differs."""
        return False

    def _compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        """The unsigned request that would carry ``payload``, with the ID and type if given.

        ``payload`` is a whole body or what a handler sees as ``event.payload``. It is not changed.
        """
        return json_delivery(payload)

    def _stand_in(self, secret: str) -> "tuple[Provider, str] | None":
        """Where only the vendor can sign: a twin with a throwaway key, and the twin's secret."""
        return None


def _unquote(text: str) -> str:
    """``unquote_plus``, a stretch at a time: given a long text, it takes 80 times the memory."""
    text = text.replace("+", " ")
    if "%" not in text:
        return text
    return b"".join(map(unquote_to_bytes, _STRETCH.findall(text))).decode(errors="replace")


def load_json(text: bytes | str) -> Any:
    try:
        return exact_json.loads(text)
    except (ValueError, RecursionError) as error:
        raise NotAnEvent(f"the body is not JSON: {error}") from None


def json_delivery(payload: Any, headers: Mapping[str, str | None] | None = None) -> Delivery:
    given = {name: value for name, value in (headers or {}).items() if value is not None}
    body = exact_json.dumps(payload).encode()
    return Delivery(body, {"Content-Type": "application/json", **given})
