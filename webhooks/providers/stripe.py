"""https://docs.stripe.com/webhooks"""

from typing import Any

from .kit.envelope import Envelope
from .kit.payloads import dig, without
from .kit.stamped_hmac import StampSigned


class Stripe(StampSigned, Envelope):
    """Snapshot, thin and Connect events. ``secret`` is the endpoint's signing secret."""

    _time_path = "created"
    _data_paths = ("data.object",)
    _header = "Stripe-Signature"
    _time_label, _signature_label, _item_separator, _joiner = "t=", "v1=", ",", "."

    def content(self, payload: Any) -> Any:
        return without(payload, "pending_webhooks")

    def has_equivalent_content(self, first: Any, second: Any) -> bool:
        # Each API version gives `data` and `request` a shape of its own.
        versioned = ("pending_webhooks", "api_version", "data", "request")
        upgraded = dig(first, "api_version") != dig(second, "api_version")
        return bool(upgraded and without(first, *versioned) == without(second, *versioned))
