"""https://docs.github.com/en/webhooks/using-webhooks/validating-webhook-deliveries"""

from typing import Any

from .kit.base import MIB, Composer, Delivery, ParsedEvent, json_delivery, load_json
from .kit.body_hmac import BodySigned
from .kit.payloads import as_object, overlay, required_header, text_at


class GitHub(BodySigned):
    """JSON or form deliveries. ``secret`` is the webhook's secret."""

    max_body_bytes = 25 * MIB
    _header = "X-Hub-Signature-256"
    _prefix = "sha256="
    event_types_have_actions = True

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        is_form = delivery.body.startswith(b"payload=")
        payload = as_object(load_json(delivery.form[0][1]) if is_form else delivery.json)
        event_id = required_header(delivery, "X-GitHub-Delivery")
        name, action = required_header(delivery, "X-GitHub-Event"), text_at(payload, "action")
        return [ParsedEvent(event_id, f"{name}.{action}" if action else name, payload)]

    def delivery_composer(self) -> Composer[Any]:
        return _GitHubComposer(self)


class _GitHubComposer(Composer[GitHub]):
    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        name, _, action = (event_type or "").partition(".")
        return json_delivery(
            overlay(payload, {"action": action or None}),
            {"X-GitHub-Delivery": event_id, "X-GitHub-Event": name or None},
        )
