"""https://developer.paddle.com/webhooks/respond-to-webhooks"""

from typing import Any

from ..errors import InvalidSignature
from .base import Delivery
from .envelope import Envelope
from .payloads import without
from .signing import Timed, labelled, mac, matches

_HEADER = "Paddle-Signature"


class Paddle(Timed, Envelope):
    """Paddle Billing. ``secret`` is the notification destination's secret key."""

    _id_path = "event_id"
    _type_path = "event_type"
    _time_path = "occurred_at"

    def verify(self, delivery: Delivery, secret: str) -> bool:
        header = delivery.header(_HEADER)
        stamps, offered = labelled(header, "ts=", ";"), labelled(header, "h1=", ";")
        if not (stamps and offered):
            raise InvalidSignature(f"the {_HEADER} header must hold ts= and h1=")
        self._check_time(stamps[0], delivery)
        return matches(_mac(stamps[0], delivery, secret), offered, "hex")

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        stamp = str(int(delivery.now))
        signature = _mac(stamp, delivery, secret).hex()
        return delivery.with_headers({_HEADER: f"ts={stamp};h1={signature}"})

    def content(self, payload: Any) -> Any:
        # A replay, or a second destination, gets a new one.
        return without(payload, "notification_id")


def _mac(stamp: str, delivery: Delivery, secret: str) -> bytes:
    return mac(secret, f"{stamp}:".encode() + delivery.body)
