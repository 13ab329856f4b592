"""https://shopify.dev/docs/apps/build/webhooks/verify-deliveries"""

from typing import Any

from .kit.base import Composer, Delivery, ParsedEvent, json_delivery
from .kit.body_hmac import BodySigned
from .kit.payloads import as_object, moment, required_header

_ID = "X-Shopify-Webhook-Id"
_TOPIC = "X-Shopify-Topic"


class Shopify(BodySigned):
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
        return [ParsedEvent(event_id, topic, payload, occurred_at)]

    def delivery_composer(self) -> Composer[Any]:
        return _ShopifyComposer(self)


class _ShopifyComposer(Composer[Shopify]):
    tenant_header = "X-Shopify-Shop-Domain"

    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        return json_delivery(payload, {_ID: event_id, _TOPIC: event_type})


def _prefixed(delivery: Delivery) -> Delivery:
    """Shopify's Events product names the same headers without the ``X-``."""
    bare = {f"X-{name}": it for name, it in delivery.headers.items() if name.startswith("Shopify-")}
    return delivery.with_headers({**bare, **delivery.headers})
