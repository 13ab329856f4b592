"""https://docs.stripe.com/webhooks"""

from typing import Any

from ..errors import InvalidSignature
from .base import Delivery
from .envelope import Envelope
from .payloads import dig, without
from .signing import Timed, labelled, mac, matches

_HEADER = "Stripe-Signature"


class Stripe(Timed, Envelope):
    """Snapshot, thin and Connect events. ``secret`` is the endpoint's signing secret."""

    _time_path = "created"
    _data_paths = ("data.object",)

    def verify(self, delivery: Delivery, secret: str) -> bool:
        header = delivery.header(_HEADER)
        stamps, offered = labelled(header, "t=", ","), labelled(header, "v1=", ",")
        if not (stamps and offered):
            raise InvalidSignature(f"the {_HEADER} header must hold t= and v1=")
        self._check_time(stamps[0], delivery)
        return matches(_mac(stamps[0], delivery, secret), offered, "hex")

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        stamp = str(int(delivery.now))
        signature = _mac(stamp, delivery, secret).hex()
        return delivery.with_headers({_HEADER: f"t={stamp},v1={signature}"})

    def content(self, payload: Any) -> Any:
        return without(payload, "pending_webhooks")

    def _same_content(self, first: Any, second: Any) -> bool:
        # Each API version gives `data` and `request` a shape of its own.
        versioned = ("pending_webhooks", "api_version", "data", "request")
        upgraded = dig(first, "api_version") != dig(second, "api_version")
        return bool(upgraded and without(first, *versioned) == without(second, *versioned))


def _mac(stamp: str, delivery: Delivery, secret: str) -> bytes:
    return mac(secret, f"{stamp}.".encode() + delivery.body)
