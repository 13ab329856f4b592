"""https://docs.gocardless.com/docs/api-reference/webhooks"""

from typing import Any

from .kit.base import Composer, Defect, Delivery, ParsedEvent, json_delivery
from .kit.batches import batch_json, each_of
from .kit.body_hmac import BodySigned
from .kit.payloads import as_object, dig, moment, overlay, required, resource, without


class GoCardless(BodySigned):
    """Batches of events. ``secret`` is the webhook endpoint's secret."""

    referenced_id_paths = ("links.*",)
    on_conflict = "acknowledge"
    _header = "Webhook-Signature"

    def parse(self, delivery: Delivery) -> list[ParsedEvent | Defect]:
        return each_of(dig(batch_json(delivery, "events.*"), "events"), _event)

    def data(self, payload: Any) -> Any:
        return resource(payload, "links")

    def content(self, payload: Any) -> Any:
        # This field describes the resource, which can be edited between two deliveries.
        return without(payload, "resource_metadata")

    def delivery_composer(self) -> Composer[Any]:
        return _GoCardlessComposer(self)


class _GoCardlessComposer(Composer[GoCardless]):
    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        if not (isinstance(payload, dict) and "events" in payload):
            payload = {"events": [payload]}
        if isinstance(events := payload["events"], list) and events:
            kind, _, action = (event_type or "").partition(".")
            given = {"id": event_id, "resource_type": kind or None, "action": action or None}
            payload = {**payload, "events": [overlay(events[0], given), *events[1:]]}
        return json_delivery(payload)


def _event(element: Any) -> ParsedEvent:
    event_id = required(as_object(element), "id")
    event_type = f"{required(element, 'resource_type')}.{required(element, 'action')}"
    return ParsedEvent(event_id, event_type, element, moment(element.get("created_at")))
