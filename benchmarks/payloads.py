"""A model-written Stripe event of about 3 KB, indented as Stripe sends it."""

import hashlib
import json
import time

_NULLS = [
    "application",
    "application_fee_amount",
    "canceled_at",
    "cancellation_reason",
    "invoice",
    "last_payment_error",
    "next_action",
    "on_behalf_of",
    "processing",
    "review",
    "setup_future_usage",
    "source",
    "statement_descriptor",
    "statement_descriptor_suffix",
    "transfer_data",
    "transfer_group",
]


def event(name: str, created: int | None = None) -> dict:
    def token(prefix: str) -> str:
        return f"{prefix}_{hashlib.sha256(f'{prefix}{name}'.encode()).hexdigest()[:24]}"

    address = {
        "city": "Rotterdam",
        "country": "NL",
        "line1": "Example Quay 12",
        "line2": None,
        "postal_code": "3011 AA",
        "state": None,
    }
    created = created or int(time.time())
    payment = {
        "id": token("pi"),
        "object": "payment_intent",
        "amount": 4200,
        "amount_capturable": 0,
        "amount_details": {"tip": {}},
        "amount_received": 4200,
        "automatic_payment_methods": {"allow_redirects": "always", "enabled": True},
        "capture_method": "automatic_async",
        "client_secret": f"{token('pi')}_{token('secret')}",
        "confirmation_method": "automatic",
        "created": created,
        "currency": "eur",
        "customer": token("cus"),
        "description": "Order of two ceramic dishes, one set of linen napkins and gift wrapping",
        "latest_charge": token("ch"),
        "livemode": False,
        "metadata": {key: token(key) for key in ("order", "cart", "visit", "campaign", "quote")},
        "payment_method": token("pm"),
        "payment_method_configuration_details": {"id": token("pmc"), "parent": None},
        "payment_method_options": {
            "bancontact": {"preferred_language": "en"},
            "card": {
                "installments": None,
                "mandate_options": None,
                "network": None,
                "request_three_d_secure": "automatic",
            },
            "ideal": {},
            "klarna": {"preferred_locale": None},
            "link": {"persistent_token": None},
            "sepa_debit": {"mandate_options": {}},
        },
        "payment_method_types": ["card", "bancontact", "ideal", "klarna", "link", "sepa_debit"],
        "receipt_email": "orders@example.com",
        "shipping": {
            "address": address,
            "carrier": "Example Post",
            "name": "Goods Inwards",
            "phone": None,
            "tracking_number": token("parcel"),
        },
        "status": "succeeded",
        **dict.fromkeys(_NULLS),
    }
    return {
        "id": token("evt"),
        "object": "event",
        "api_version": "2026-11-18",
        "created": created,
        "data": {"object": payment},
        "livemode": False,
        "pending_webhooks": 1,
        "request": {"id": token("req"), "idempotency_key": token("key")},
        "type": "payment_intent.succeeded",
    }


def body(name: str) -> bytes:
    return json.dumps(event(name), indent=2).encode()
