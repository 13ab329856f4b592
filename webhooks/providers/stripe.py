"""https://docs.stripe.com/webhooks"""

import re
from dataclasses import replace
from typing import Any

from ..errors import NotAnEvent
from ..model.events import Headers
from .kit.base import Answer
from .kit.envelope import Envelope
from .kit.payloads import dig, text_at, without
from .kit.references import under
from .kit.stamped_hmac import StampSigned

_VERSION_HEADER = "Stripe-Version"
_API_VERSION = re.compile("[A-Za-z0-9._-]{1,100}")


class Stripe(StampSigned, Envelope):
    """Snapshot, thin and Connect events. ``secret`` is the endpoint's signing secret."""

    referenced_id_paths = (
        *under("data.object", "id customer payment_intent charge invoice subscription"),
        *under("data.object", "latest_charge latest_invoice charges.data setup_intent"),
        *under("data.object", "customer_account source_transaction"),
        # Where invoices and their payments have them from API version 2025-03-31 on.
        "data.object.parent.subscription_details.subscription",
        *under("data.object.payment", "payment_intent charge"),
        *under("data.object.payments.data.payment", "payment_intent charge"),
        *under("data.object", "card cardholder"),  # of an Issuing authorization
        "related_object",  # of a thin event
    )
    _kind_path = "object"
    _time_path = "created"
    _data_paths = ("data.object",)
    _header = "Stripe-Signature"
    _time_label, _signature_label, _item_separator, _joiner = "t=", "v1=", ",", "."

    def refuse_lookalike_in_file(self, payload: Any) -> None:
        super().refuse_lookalike_in_file(payload)
        # An event that someone wrote by hand may have only one of these signs.
        event_id, event_type = text_at(payload, "id"), text_at(payload, "type")
        signs = (event_id.startswith("evt_"), "." in event_type, dig(payload, "object"))
        if event_id and event_type and not any(signs) and dig(payload, "data") is None:
            raise NotAnEvent("it is not an event: it has an 'id' and a 'type', but no 'data'")

    def content(self, payload: Any) -> Any:
        return without(payload, "pending_webhooks")

    def adapt_reply(self, reply: Answer, payload: Any) -> Answer:
        # Stripe disregards the answer to an authorization unless it names an API version.
        version = text_at(payload, "api_version")
        if not _API_VERSION.fullmatch(version) or _VERSION_HEADER in Headers(reply.headers):
            return reply
        return replace(reply, headers={**reply.headers, _VERSION_HEADER: version})

    def has_equivalent_content(self, first: Any, second: Any) -> bool:
        # Each API version gives `data` and `request` a shape of its own.
        versioned = ("pending_webhooks", "api_version", "data", "request")
        upgraded = dig(first, "api_version") != dig(second, "api_version")
        return bool(upgraded and without(first, *versioned) == without(second, *versioned))
