"""https://developers.facebook.com/docs/graph-api/webhooks"""

import hmac
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl

from ..credentials import Secret, handles_secrets
from ..errors import ConfigurationError, InvalidSignature, NotAnEvent
from .base import MAX_BATCH, MIB, Answer, Defect, Delivery, ParsedEvent, json_delivery
from .batches import batch_json, each_of
from .body_hmac import BodySigned
from .compound_ids import compound_id
from .payloads import (
    as_object,
    dig,
    moment,
    overlay,
    payload_digest,
    required,
    resource,
    text_at,
    without,
)

# Where a body can hold an event, innermost first.
_MESSAGE = "entry.0.changes.0.value.messages.0"
_STATUS = "entry.0.changes.0.value.statuses.0"
_CHANGE = "entry.0.changes.0"
_MESSAGING = "entry.0.messaging.0"
_STANDBY = "entry.0.standby.0"
_ENTRY = "entry.0"
_EVERY_PLACE = [it.replace(".0", ".*") for it in (_MESSAGE, _STATUS, _MESSAGING, _STANDBY)]
_PARTY_FIELDS = {"messages": "from", "statuses": "recipient_id"}
_ID_PATHS = {_MESSAGE: "id", _STATUS: "id", _MESSAGING: "message.mid"}


class Meta(BodySigned):
    """WhatsApp, Messenger, Instagram and other Graph API webhooks. ``secret`` is the app secret.

    :param verify_token: The text entered beside the callback URL. Without it, the handshake is
        refused.
    """

    on_conflict = "acknowledge"
    _methods = ("GET", "POST")
    _header = "X-Hub-Signature-256"
    _prefix = "sha256="

    @handles_secrets
    def __init__(self, *, verify_token: str | None = None) -> None:
        if verify_token is not None and not (isinstance(verify_token, str) and verify_token):
            raise ConfigurationError("verify_token must be text that is not empty, or None.")
        self._verify_token = Secret(verify_token) if verify_token else None

    def parse(self, delivery: Delivery) -> list[ParsedEvent | Defect]:
        """Each payload is the body as it would be if Meta had sent that event alone."""
        body = as_object(batch_json(delivery, *_EVERY_PLACE))
        if not isinstance(body.get("entry"), list):
            raise NotAnEvent("the body has no 'entry' list")
        # Every payload repeats its context, so a small body could otherwise grow without end.
        payloads, room = [], 4 * len(delivery.body) + 16 * MIB
        parts = (part for entry in body["entry"] for part in _split_entry(entry))
        for part in islice(parts, MAX_BATCH + 1):
            payloads.append({**body, "entry": [part]})
            room -= len(json.dumps(payloads[-1]))
            if room < 0:
                raise NotAnEvent("the events are too large, each with a copy of its context")
        return each_of(payloads, _event)

    def data(self, payload: Any) -> Any:
        place = _place(payload)
        return resource(payload, f"{place}.value" if place == _CHANGE else place, place)

    def content(self, payload: Any) -> Any:
        # What surrounds the event, such as a contact's name, may be newer on a retry.
        return dig(payload, _place(payload))

    def _challenge(self, delivery: Delivery, secret: str) -> Answer | None:
        if delivery.method == "POST":
            return None
        query = dict(parse_qsl(delivery.url.partition("?")[2]))
        if query.get("hub.mode") != "subscribe" or "hub.challenge" not in query:
            raise InvalidSignature("a GET must have hub.mode=subscribe and a hub.challenge")
        if self._verify_token is None:
            raise InvalidSignature("the handshake needs Meta(verify_token=...)")
        offered = query.get("hub.verify_token", "")
        if not hmac.compare_digest(offered.encode(), self._verify_token.value.encode()):
            raise InvalidSignature("hub.verify_token is not this source's verify_token")
        headers = {"X-Content-Type-Options": "nosniff"}
        return Answer(200, query["hub.challenge"].encode(), "text/plain", headers)

    def _compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        place = _place(payload)
        given = {}
        if place == _CHANGE and event_type:
            about, _, given["field"] = event_type.rpartition(".")
            payload = overlay(payload, {"object": about or None})
        elif event_id and place in _ID_PATHS and (place != _MESSAGING or _mid(dig(payload, place))):
            given[_ID_PATHS[place]] = event_id
        return json_delivery(_overlay_at(payload, place, given) if given else payload)


def _event(payload: Any) -> ParsedEvent:
    place = _place(payload)
    element = as_object(dig(payload, place))
    if place in (_MESSAGE, _STATUS):
        stamp = text_at(element, "timestamp")
        occurred_at = moment(float(stamp)) if stamp.isdecimal() else None
        if place == _MESSAGE:
            event_id, event_type = compound_id(required(element, "id")), "message"
        else:
            event_id = compound_id(required(element, "id"), required(element, "status"))
            event_type = "status"
        return ParsedEvent(event_id, event_type, payload, occurred_at)
    event_id, occurred_at = payload_digest(payload), None
    names = [text_at(payload, "object"), text_at(element, "field")]
    if place in (_MESSAGING, _STANDBY):
        occurred_at = moment(element.get("timestamp"), per_second=1000)
        # The kind is the name of the one object that is not a party.
        kinds = without(element, "sender", "recipient")
        kind = min((name for name in kinds if isinstance(kinds[name], dict)), default="messaging")
        names += ["standby" if place == _STANDBY else "", kind]
    if place == _MESSAGING and (mid := _mid(element)):
        event_id = compound_id(mid)
    return ParsedEvent(event_id, ".".join(filter(None, names)), payload, occurred_at)


def _mid(element: Any) -> str:
    """A Messenger message's ID. An echo or a deletion repeats that of another event."""
    repeats = dig(element, "message.is_echo") or dig(element, "message.is_deleted")
    return "" if repeats else text_at(element, "message.mid")


def _place(payload: Any) -> str:
    """The path of the first event."""
    for place in (_MESSAGE, _STATUS, _CHANGE, _MESSAGING, _STANDBY):
        if _is_filled_list(dig(payload, place.removesuffix(".0"))):
            return place
    return _ENTRY


def _split_entry(entry: Any) -> Iterator[Any]:
    # `time` is when this attempt was sent.
    for part in _split(without(entry, "time"), "changes", "messaging", "standby"):
        if _is_filled_list(dig(part, "changes")):
            yield from ({**part, "changes": [each]} for each in _split_change(part["changes"][0]))
        else:
            yield part


def _split_change(change: Any) -> Iterator[Any]:
    value = dig(change, "value")
    lists = [name for name in _PARTY_FIELDS if _is_filled_list(dig(value, name))]
    if not lists:
        yield change
    elif not _is_filled_list(value.get("contacts")):
        yield from ({**change, "value": part} for part in _split(value, *lists))
    else:
        # Each part gets its own party's contact, and any that match no party.
        by_party: dict[str, list[Any]] = {
            text_at(each, _PARTY_FIELDS[name]): [] for name in lists for each in value[name]
        }
        unmatched: list[Any] = []
        for contact in value["contacts"]:
            by_party.get(text_at(contact, "wa_id"), unmatched).append(contact)
        for part in _split(without(value, "contacts"), *lists):
            parties = [
                text_at(part[name][0], _PARTY_FIELDS[name]) for name in lists if name in part
            ]
            own = by_party[parties[0]] if parties else []
            yield {**change, "value": {**part, "contacts": own + unmatched}}


def _split(holder: Any, *names: str) -> Iterator[Any]:
    """A copy of ``holder`` for each element of the named lists, and one for any other lists."""
    lists = [name for name in names if _is_filled_list(dig(holder, name))]
    rest = without(holder, *lists)
    for name in lists:
        context = {key: value for key, value in rest.items() if not isinstance(value, list)}
        yield from ({**context, name: [element]} for element in holder[name])
    if not lists or any(map(_is_filled_list, rest.values())):
        yield rest


def _is_filled_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value)


def _overlay_at(holder: Any, place: str, values: dict[str, str]) -> Any:
    """``overlay`` at a path that leads through the first elements of lists."""
    if not place:
        return overlay(holder, values)
    step, _, rest = place.partition(".")
    if isinstance(holder, list):
        return [_overlay_at(holder[0], rest, values), *holder[1:]]
    return {**holder, step: _overlay_at(holder[step], rest, values)}
