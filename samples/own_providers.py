"""Senders that have no built-in class."""

import hmac
from datetime import UTC, datetime

from webhooks.providers import HMAC, Delivery, InvalidSignature, ParsedEvent, Provider

# [settings]
paystack = HMAC("X-Paystack-Signature", type="event", digest="sha512")
lemon_squeezy = HMAC("X-Signature", type="meta.event_name")
checkout_com = HMAC("Cko-Signature", id="id", type="type")
# [/settings]


class Warehouse(Provider):
    """Signs "<time>.<body>", and sends a list of events."""

    def verify(self, delivery: Delivery, secret: str) -> bool:
        sent_at = delivery.header("X-Sent-At")  # a missing header is refused, by name
        if abs(delivery.now - int(sent_at)) > 300:
            raise InvalidSignature("the request is more than five minutes off")
        expected = hmac.digest(secret.encode(), f"{sent_at}.".encode() + delivery.body, "sha256")
        return hmac.compare_digest(expected, bytes.fromhex(delivery.header("X-Signature")))

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        return [
            ParsedEvent(each["id"], each["kind"], each, datetime.fromtimestamp(each["at"], UTC))
            for each in delivery.json["events"]
        ]
