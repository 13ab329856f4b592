"""https://shopify.dev/docs/apps/build/webhooks/verify-deliveries"""

import re
from typing import Any

from .kit.base import Composer, Delivery, ParsedEvent, json_delivery
from .kit.body_hmac import BodySigned
from .kit.corrected_types import CorrectedTypes
from .kit.payloads import as_object, moment, required_header

_ID = "X-Shopify-Webhook-Id"
_TOPIC = "X-Shopify-Topic"
_ACTION = "X-Shopify-Action"
# Only the Events product's topics have a capital. Others have dots too: customer.tags_added.
_TOPIC_AND_ACTION = re.compile(r"([A-Z]\w*)\.(\w+)")


class Shopify(CorrectedTypes, BodySigned):
    """JSON deliveries. ``secret`` is the app's client secret."""

    referenced_id_paths = (
        "id",
        "order_id",
        "customer",
        "customer_id",
        "checkout_id",
        "orders_requested",
        "orders_to_redact",
    )
    on_conflict = "acknowledge"  # four hours of errors delete the subscription
    _header = "X-Shopify-Hmac-Sha256"
    _encoding = "base64"

    def verify(self, delivery: Delivery, secret: str) -> bool:
        return super().verify(_prefixed(delivery), secret)

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        payload, delivery = as_object(delivery.json), _prefixed(delivery)
        event_id, topic = required_header(delivery, _ID), required_header(delivery, _TOPIC)
        occurred_at = moment(delivery.headers.get("X-Shopify-Triggered-At"))
        with_action = f"{topic}.{delivery.headers.get(_ACTION, '')}"
        event_type = with_action if _TOPIC_AND_ACTION.fullmatch(with_action) else topic
        return [ParsedEvent(event_id, event_type, payload, occurred_at)]

    def former_type(self, event_type: str) -> str:
        parts = _TOPIC_AND_ACTION.fullmatch(event_type)
        return parts[1] if parts else event_type

    def delivery_composer(self) -> Composer[Any]:
        return _ShopifyComposer(self)


class _ShopifyComposer(Composer[Shopify]):
    tenant_header = "X-Shopify-Shop-Domain"

    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        parts = _TOPIC_AND_ACTION.fullmatch(event_type or "")
        topic, action = parts.groups() if parts else (event_type, None)
        return json_delivery(payload, {_ID: event_id, _TOPIC: topic, _ACTION: action})


def _prefixed(delivery: Delivery) -> Delivery:
    """Shopify's Events product names the same headers without the ``X-``."""
    bare = {f"X-{name}": it for name, it in delivery.headers.items() if name.startswith("Shopify-")}
    return delivery.with_headers({**bare, **delivery.headers})
