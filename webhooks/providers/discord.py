"""https://github.com/discord/discord-api-docs/blob/main/developers/events/webhook-events.mdx"""

from dataclasses import replace
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .kit.base import Answer, Composer, Delivery, ParsedEvent, Provider, json_delivery
from .kit.payloads import (
    as_object,
    dig,
    moment,
    overlay,
    payload_digest,
    required,
    resource,
    text_at,
)
from .kit.references import under
from .kit.signing import decode, decoded, ed25519_signed
from .kit.vendor_signed import VendorSigned, with_private_key

_SIGNATURE = "X-Signature-Ed25519"
_TIME = "X-Signature-Timestamp"
_PING = "0"


class Discord(VendorSigned[Ed25519PrivateKey]):
    """Webhook events, not interactions. ``secret`` is the application's public key, in hex."""

    referenced_id_paths = under("event.data", "id user user_id guild guild_id subscription_id")
    on_conflict = "acknowledge"

    def verify(self, delivery: Delivery, secret: str) -> bool:
        offered, stamp = decoded([delivery.header(_SIGNATURE)], "hex"), delivery.header(_TIME)
        self._check_time(stamp, delivery)
        key, message = decode(secret, "hex"), stamp.encode() + delivery.body
        return any(ed25519_signed(key, message, each) for each in offered)

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        payload = as_object(delivery.json)
        event_type, stamp = required(payload, "event.type"), dig(payload, "event.timestamp")
        return [ParsedEvent(payload_digest(payload), event_type, payload, moment(stamp))]

    def data(self, payload: Any) -> Any:
        return resource(payload, "event.data")

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        stamp = str(int(delivery.now))
        signature = self._signing_key().sign(stamp.encode() + delivery.body)
        return delivery.with_headers({_TIME: stamp, _SIGNATURE: signature.hex()})

    def check_secret_format(self, secret: str) -> None:
        if [len(key) for key in decoded([secret], "hex")] != [32]:
            raise ValueError("it must be the application's public key, 64 hex digits")

    def answer_verified_handshake(self, delivery: Delivery, secret: str) -> Answer | None:
        return Answer(204) if text_at(delivery.json, "type") == _PING else None

    def adapt_usual_answer(self, usual: Answer) -> Answer:
        return replace(usual, status=204, body=b"") if usual.status == 200 else usual

    def delivery_composer(self) -> Composer[Any]:
        return _DiscordComposer(self)


class _DiscordComposer(Composer[Discord]):
    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        return json_delivery(overlay(payload, {"event.type": event_type}))

    def stand_in(self, secret: str) -> tuple[Provider, str]:
        key = Ed25519PrivateKey.generate()
        return with_private_key(self.provider, key), key.public_key().public_bytes_raw().hex()
