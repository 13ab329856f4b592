"""https://woocommerce.github.io/woocommerce-rest-api-docs/#webhooks"""

import re
from typing import Any
from urllib.parse import unquote

from ..errors import NotAnEvent
from .kit.base import Answer, Composer, Delivery, ParsedEvent, json_delivery
from .kit.body_hmac import BodySigned
from .kit.compound_ids import compound_id
from .kit.payloads import dig, moment, payload_digest, required_header

_DELIVERY = "X-WC-Webhook-Delivery-ID"
_SHOP = "X-WC-Webhook-Source"
_TOPIC = "X-WC-Webhook-Topic"
_PING = re.compile(rb"webhook_id=[0-9]{1,20}")
_EVENT_ID = re.compile("(?P<delivery>[^:]+):(?P<shop>[^:]*):[^:]+:[0-9a-f]{64}")


class WooCommerce(BodySigned):
    """A shop's webhooks. ``secret`` is the webhook's secret."""

    referenced_id_paths = ("id", "parent_id", "customer_id", "transaction_id", "refunds")
    on_conflict = "acknowledge"  # seven errors in a row disable the webhook
    _header = "X-WC-Webhook-Signature"
    _encoding = "base64"

    def answer_unsigned_handshake(self, delivery: Delivery, secret: str) -> Answer | None:
        return Answer(content_type="text/plain") if _PING.fullmatch(delivery.body) else None

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        payload = delivery.json
        # A plugin's topic may send an array, and PHP writes an empty object as one.
        if not isinstance(payload, dict | list):
            raise NotAnEvent("the body is not a JSON object or array")
        topic = required_header(delivery, _TOPIC)
        # All that a webhook sends in one second shares a delivery ID, and two events can have
        # equal bodies. Only both together tell events apart.
        event_id = compound_id(
            required_header(delivery, _DELIVERY),
            delivery.headers.get(_SHOP, ""),
            topic,
            payload_digest(payload),
        )
        return [ParsedEvent(event_id, topic, payload, moment(dig(payload, "date_modified_gmt")))]

    def referenced_ids(self, payload: Any) -> list[str]:
        # Zero stands for no parent, or for a guest.
        return [each for each in super().referenced_ids(payload) if each != "0"]

    def delivery_composer(self) -> Composer[Any]:
        return _WooCommerceComposer(self)


class _WooCommerceComposer(Composer[WooCommerce]):
    tenant_header = _SHOP

    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        headers = {_DELIVERY: event_id, _TOPIC: event_type}
        # A stored event's whole ID is taken apart, so that sending it again is a duplicate.
        if whole := _EVENT_ID.fullmatch(str(event_id)):
            headers[_DELIVERY] = unquote(whole["delivery"])
            headers[_SHOP] = unquote(whole["shop"]) or None
        return json_delivery(payload, headers)
