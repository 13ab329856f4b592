"""https://docs.slack.dev/apis/events-api/"""

import json
from typing import Any

from ..errors import NotAnEvent
from .kit.base import Answer, Composer, Delivery, ParsedEvent, json_delivery
from .kit.payloads import (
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
from .kit.references import under
from .kit.v0_hmac import V0Signed

_CALLBACK = "event_callback"
_HANDSHAKE = "url_verification"


class Slack(V0Signed):
    """The Events API. ``secret`` is the app's signing secret."""

    referenced_id_paths = under(
        "event", "user channel ts thread_ts item.channel item.ts message.ts deleted_ts file_id"
    )
    on_conflict = "acknowledge"  # an hour of errors suspends delivery
    _header = "X-Slack-Signature"
    _time_header = "X-Slack-Request-Timestamp"

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        # `token` is the app's older credential, so it is not stored.
        payload = without(as_object(delivery.json), "token")
        kind = required(payload, "type")
        if kind == _HANDSHAKE:
            raise NotAnEvent(f"{_HANDSHAKE} is a handshake")
        event_type = required(payload, "event.type") if kind == _CALLBACK else kind
        # Notices such as app_rate_limited have no ID.
        event_id = text_at(payload, "event_id") or payload_digest(payload)
        return [ParsedEvent(event_id, event_type, payload, moment(payload.get("event_time")))]

    def data(self, payload: Any) -> Any:
        return resource(payload, "event")

    def content(self, payload: Any) -> Any:
        # The wrapper names one installation that can see the event. A retry may name another.
        return self.data(payload)

    def answer_verified_handshake(self, delivery: Delivery, secret: str) -> Answer | None:
        if dig(delivery.json, "type") != _HANDSHAKE:
            return None
        return Answer(body=json.dumps({"challenge": required(delivery.json, "challenge")}).encode())

    def delivery_composer(self) -> Composer[Any]:
        return _SlackComposer(self)


class _SlackComposer(Composer[Slack]):
    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        if dig(payload, "type") in (None, _CALLBACK):
            given = {"type": _CALLBACK, "event.type": event_type}
        else:
            given = {"type": event_type}
        return json_delivery(overlay(payload, {**given, "event_id": event_id}))
