"""Adyen's balance platform and management webhooks, which sign the whole body."""

from typing import Any

from .adyen import AdyenBase
from .kit.base import Composer, Delivery, ParsedEvent, json_delivery
from .kit.body_hmac import BodySigned
from .kit.payloads import as_object, moment, overlay, payload_digest, resource, text_at
from .kit.references import under
from .kit.signing import mac


class AdyenPlatform(AdyenBase, BodySigned):
    """Platform and management webhooks. ``secret`` is the webhook's HMAC key."""

    referenced_id_paths = (
        *under("data", "id accountHolder accountHolderId balanceAccount balanceAccountId"),
        *under("data", "transfer paymentInstrument transactionId categoryData.pspPaymentReference"),
        *under("data", "balanceAccount.accountHolderId sweep"),
    )
    _header = "HmacSignature"
    _encoding = "base64"

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        payload = as_object(delivery.json)
        occurred_at = moment(payload.get("timestamp") or payload.get("createdAt"))
        event_type = text_at(payload, "type")
        return [ParsedEvent(payload_digest(payload), event_type, payload, occurred_at)]

    def data(self, payload: Any) -> Any:
        return resource(payload, "data")

    def _mac(self, delivery: Delivery, secret: str) -> bytes:
        return mac(self._key(secret), delivery.body)

    def delivery_composer(self) -> Composer[Any]:
        return _AdyenPlatformComposer(self)


class _AdyenPlatformComposer(Composer[AdyenPlatform]):
    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        return json_delivery(overlay(payload, {"type": event_type}), {"Protocol": "HmacSHA256"})
