"""A source: one provider's URL, with its options and its handlers."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast, overload
from uuid import UUID

from ..errors import CallbackFailed, ConfigurationError
from ..model.credentials import Secret, handles_secrets
from ..model.events import Event, Headers
from ..model.handlers import Handlers, KeyOfEvent
from ..model.records import Record
from ..model.redaction import holds_placeholder
from ..model.replies import Replies, Reply
from ..model.settings import seconds_above_zero
from ..model.typed import Model
from ..providers.kit.base import Provider
from ..providers.kit.corrected_types import CorrectedTypes
from ..store.window import WindowKeys
from .around import Arounds

Secrets = str | Sequence[str]
SecretOfTenant = Callable[[str], Secrets | None]
References = Callable[[Event], Iterable[str | int | UUID | None] | None]
F = TypeVar("F", bound=Callable[[Event], object])
M = TypeVar("M")
R = TypeVar("R")


@dataclass(kw_only=True, eq=False, repr=False)
class Source:
    """One provider's URL and handlers. :meth:`Webhooks.source` makes it."""

    #: As given to :meth:`Webhooks.source`.
    name: str
    provider: Provider
    handlers: Handlers
    secret: Secrets | SecretOfTenant | None
    url: str | None
    tenant: Callable[[Event], str | int | None] | None
    accept: Callable[[Event], object] | None
    deduplicate: bool
    window: WindowKeys | None = None
    on_conflict: Literal["reject", "acknowledge"]
    defer: bool | Callable[[str], object]
    #: An ``operations.listing.Lister``, or ``None``.
    backfill: Any = None
    expect_every: timedelta | None = None
    keep_refused: int = 0
    references: References | None = None
    redact: frozenset[str] = frozenset()
    replies: Replies = field(default_factory=Replies)
    #: The blueprint's, shared by all its sources.
    arounds: Arounds = field(default_factory=Arounds)

    def __repr__(self) -> str:
        """Only the name: the provider, the URL and the functions may each hold a secret too."""
        return f"<Source {self.name!r}>"

    @overload
    def on(
        self,
        *types: str,
        name: str | None = None,
        once: KeyOfEvent | None = None,
        latest: KeyOfEvent | None = None,
        order: KeyOfEvent | None = None,
        timeout: float | timedelta | None = None,
        model: None = None,
    ) -> Callable[[F], F]: ...

    @overload
    def on(
        self,
        *types: str,
        name: str | None = None,
        once: Callable[[Event[M]], object] | None = None,
        latest: Callable[[Event[M]], object] | None = None,
        order: Callable[[Event[M]], object] | None = None,
        timeout: float | timedelta | None = None,
        model: type[M],
    ) -> Callable[[Callable[[Event[M]], R]], Callable[[Event[M]], R]]: ...

    def on(
        self,
        *types: str,
        name: str | None = None,
        once: KeyOfEvent | None = None,
        latest: KeyOfEvent | None = None,
        order: KeyOfEvent | None = None,
        timeout: float | timedelta | None = None,
        model: type[Any] | None = None,
    ) -> Callable[[Any], Any]:
        """Register ``handler(event)`` for events of these types, and return it unchanged.

        :param types: ``*`` is the only wildcard.
        :param name: Its success is recorded under this. Default: the function's name, so pass
            the old one when you rename the function.
        :param once: A function of the event. Of events that it gives one key, the handler runs
            for the first only. ``None`` for a key leaves only the event ID to count.
        :param latest: A function of the event. Events that it gives one key run one at a time,
            and one that occurred before another that has been handled is skipped as stale.
            Of two with the same time, the one that arrived later counts as the newer.
        :param order: A function of the event, whose value ``latest`` goes by in place of the
            time: a number, a string, a datetime or a tuple of those. Greater is newer.
        :param timeout: Seconds or a ``timedelta``, above 0. A run that takes longer is rolled
            back and counts as a failure. Default: ``WEBHOOKS_HANDLER_TIMEOUT``.
        :param model: A pydantic model, or another type that pydantic validates. The handler and
            its key functions get ``event.data`` as one. If it does not fit, the handler gives up.
        """
        if not types or not all(isinstance(each, str) for each in types):
            raise ConfigurationError(
                'Give on() the types to handle: @source.on("invoice.paid"), or "*" for all.'
            )
        for option, key in {"once": once, "latest": latest, "order": order}.items():
            if key is not None and not callable(key):
                raise ConfigurationError(f"{option}= must be a function of the event, not {key!r}.")
        if order is not None and latest is None:
            raise ConfigurationError("order= needs latest=, to say which events are compared.")
        seconds = None if timeout is None else seconds_above_zero(timeout, "timeout=")
        typed = None if model is None else Model(model)

        def register(function: F) -> F:
            self.handlers.add(function, types, name, once, latest, order, seconds, typed)
            return function

        return register

    def reply(self, *types: str) -> Callable[[F], F]:
        """Register ``reply(event)`` to answer deliveries of these types, and return it unchanged.

        It returns what a Flask view may. It runs during the request and before the handlers, and
        its response is committed with its writes, so a duplicate gets the same one. If it raises,
        nothing is stored and the provider gets 500. See :doc:`/howto/replies`.

        :param types: ``*`` is the only wildcard. No two replies may match one type.
        """
        if not types or not all(isinstance(each, str) for each in types):
            raise ConfigurationError('Give reply() the types to answer: @source.reply("/billing").')

        def register(function: F) -> F:
            self.replies.add(function, types, have_actions=self.provider.event_types_have_actions)
            return function

        return register

    def reply_to(self, event_type: str) -> Reply | None:
        have_actions = self.provider.event_types_have_actions
        return self.replies.matching(event_type, have_actions=have_actions)

    def matching(self, event_type: str) -> list[str]:
        broader = [event_type.partition(".")[0]] if self.provider.event_types_have_actions else []
        if isinstance(self.provider, CorrectedTypes):
            broader.append(self.provider.former_type(event_type))
        return self.handlers.matching([event_type, *broader])

    def event(self, record: Record) -> Event:
        """The one way that an event reaches users' code, so it is the same on every path."""
        payload_json = record.content.payload if record.content else "null"
        payload = json.loads(payload_json)
        return Event(
            id=record.id,
            type=record.type,
            source=record.source,
            tenant=record.tenant,
            key=record.key,
            payload=payload,
            payload_json=payload_json,
            data=payload if record.defect or payload is None else self.provider.data(payload),
            headers=Headers(record.content.headers if record.content else ()),
            occurred_at=record.occurred_at,
            received_at=record.received_at,
            attempt=record.attempts,
        )

    def typed(self, event: Event, model: Model) -> Event:
        """With ``data`` as an instance of ``model``, read from the stored text."""
        text = "null" if event.payload is None else self.provider.data_as_json(event.payload_json)
        return replace(event, data=model.read(text))

    def references_of(self, record: Record) -> Iterator[str]:
        """What the event is about: the provider's IDs, and then the user's. None once pruned."""
        if record.content is None or record.defect:
            return
        culprit = "the provider's referenced_ids()"
        try:
            event = self.event(record)
            yield from _as_references(self.provider.referenced_ids(event.payload))
            if self.references:
                culprit = "the source's references function"
                yield from _as_references(self.references(event))
        except Exception as error:
            raise CallbackFailed(f"{culprit} raised") from error

    def is_about(self, record: Record, reference: str | None) -> bool:
        """For an event that is not stored. Every event is about ``None``."""
        return reference is None or reference in self.references_of(record)

    def secrets(self, tenant: str | None) -> list[Secret[str]]:
        """What to verify with. Empty for an unknown tenant."""
        if not callable(self.secret):
            return list(map(Secret, self.secret or ()))
        return [] if tenant is None else list(map(Secret, self._look_up(tenant)))

    @handles_secrets
    def _look_up(self, tenant: str) -> Sequence[str]:
        try:
            found = cast(SecretOfTenant, self.secret)(tenant)
        except Exception as error:
            raise CallbackFailed("the source's secret function raised") from error
        return () if found is None else usable_secrets(self.provider, found)


def _as_references(given: Iterable[object] | None) -> Iterator[str]:
    """A lone string is one reference, not a list of letters. Skips empty and redacted values."""
    for each in [given] if isinstance(given, str | int | UUID) else given or ():
        if isinstance(each, bool) or not isinstance(each, str | int | UUID | None):
            raise TypeError(f"A reference is a string, an integer or a UUID, not {type(each)}.")
        if each not in (None, "") and not holds_placeholder(str(each)):
            yield str(each)


def usable_secrets(provider: Provider, given: object) -> tuple[str, ...]:
    """One secret or several, trimmed. The error never quotes one."""
    secrets = [given] if isinstance(given, str) else given
    if not isinstance(secrets, list | tuple) or not all(isinstance(s, str) for s in secrets):
        raise ConfigurationError("the secret must be a string or a list of strings")
    trimmed = tuple(secret.strip() for secret in secrets)
    if not trimmed or not all(trimmed):
        raise ConfigurationError("the secret is empty")
    for secret in trimmed:
        try:
            secret.encode()
            provider.check_secret_format(secret)
        except ValueError as error:
            cause = "it is not valid text" if isinstance(error, UnicodeError) else error
            raise ConfigurationError(f"the secret cannot be decoded: {cause}") from None
    return trimmed
