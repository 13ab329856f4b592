"""Making the request that a provider would send, for ``send`` and ``testing.deliver``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import NotAnEvent
from ..model.credentials import handles_secrets
from ..providers.kit.base import Delivery, Provider
from ..providers.kit.payloads import payload_digest


def composed(provider: Provider, payload: Any) -> Delivery:
    """The unsigned request that would carry ``payload``, with no ID or type added."""
    return provider._compose(payload, None, None)


def unsigned(
    provider: Provider, payload: Any, event_id: str | None = None, event_type: str | None = None
) -> Delivery:
    """Bytes are kept as they are. Anything else is composed into the provider's body."""
    if isinstance(payload, bytes):
        stand_in = event_id or payload_digest(payload.hex())[:32]
        return replace(provider._compose({}, stand_in, event_type), body=payload)
    delivery = provider._compose(payload, event_id, event_type)
    if event_id is None and not parses(provider, delivery):
        # An ID that travels in a header: the same payload, sent again, is then a duplicate.
        delivery = replace(
            provider._compose(payload, payload_digest([event_type, payload])[:32], event_type),
            body=delivery.body,
        )
    return delivery


def as_delivered(
    provider: Provider, exported: Mapping[str, Any], event_id: str | None, event_type: str | None
) -> Delivery:
    """A line of an export, under its own ID and type unless others are given."""
    if "payload" not in exported:
        raise NotAnEvent("its payload was pruned before the export")
    delivery = provider._compose(exported["payload"], event_id, event_type)
    named = provider._compose(
        exported["payload"], event_id or exported.get("id"), event_type or exported.get("type")
    )
    # The body holds its own ID already; only headers can have lost it.
    own = {name: it for name, it in exported.get("headers", {}).items() if name.startswith("X-")}
    return replace(delivery, headers={**own, **named.headers})


def tenant_headers(provider: Provider, tenant: str | None) -> dict[str, str]:
    return {provider._tenant_header: tenant} if provider._tenant_header and tenant else {}


@handles_secrets
def signed(
    provider: Provider, delivery: Delivery, secret: str, url: str, headers: Mapping[str, str]
) -> Delivery:
    """Signed as of now. ``headers`` are signed too, and then overrule what signing added."""
    fresh = Delivery(delivery.body, delivery.headers, url).with_headers(headers)
    return provider.sign(fresh, secret).with_headers(headers)


def parses(provider: Provider, delivery: Delivery) -> bool:
    try:
        provider.parse(delivery)
    except (NotAnEvent, LookupError, TypeError):
        return False
    return True
