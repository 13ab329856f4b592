"""Adyen's balance platform and management webhooks, which sign the whole body."""

from typing import Any

from ..errors import MissingSignature
from .adyen import BODY_SIGNATURE_HEADER, AdyenBase
from .kit.base import Composer, Delivery, ParsedEvent, json_delivery
from .kit.body_hmac import BodySigned
from .kit.corrected_types import CorrectedTypes
from .kit.payloads import as_object, moment, overlay, payload_digest, resource, text_at
from .kit.references import under
from .kit.signing import mac


class AdyenPlatform(AdyenBase, CorrectedTypes, BodySigned):
    """Platform and management webhooks. ``secret`` is the webhook's HMAC key."""

    referenced_id_paths = (
        *under("data", "id accountHolder accountHolderId balanceAccount balanceAccountId"),
        *under("data", "transfer paymentInstrument transactionId categoryData.pspPaymentReference"),
        *under("data", "balanceAccount.accountHolderId sweep"),
    )
    _header = BODY_SIGNATURE_HEADER
    _encoding = "base64"

    def verify(self, delivery: Delivery, secret: str) -> bool:
        if self._header not in delivery.headers:
            if b'"notificationItems"' in delivery.body:
                raise MissingSignature("the Adyen class takes webhooks with notificationItems")
            self._refuse_unsigned_notice(delivery)
        return super().verify(delivery, secret)

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        payload = as_object(delivery.json)
        stamp = payload.get("timestamp") or payload.get("createdAt") or payload.get("eventDate")
        event_type = text_at(payload, "type") or text_at(payload, "eventType")
        return [ParsedEvent(payload_digest(payload), event_type, payload, moment(stamp))]

    def former_type(self, event_type: str) -> str:
        # Only the classic platforms write their types in capitals.
        return "" if event_type.isupper() else event_type

    def type_in_digest(self, event_type: str, payload: Any) -> str:
        is_classic = event_type == text_at(payload, "eventType") and not text_at(payload, "type")
        return "" if is_classic else event_type

    def data(self, payload: Any) -> Any:
        return resource(payload, "data")

    def _mac(self, delivery: Delivery, secret: str) -> bytes:
        return mac(self._key(secret), delivery.body)

    def delivery_composer(self) -> Composer[Any]:
        return _AdyenPlatformComposer(self)


class _AdyenPlatformComposer(Composer[AdyenPlatform]):
    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        return json_delivery(overlay(payload, {"type": event_type}), {"Protocol": "HmacSHA256"})
