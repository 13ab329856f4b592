"""https://docs.github.com/en/webhooks/using-webhooks/validating-webhook-deliveries"""

from collections.abc import Iterator
from typing import Any

from .kit.base import MIB, Composer, Delivery, ParsedEvent, json_delivery, load_json
from .kit.body_hmac import BodySigned
from .kit.payloads import as_object, overlay, required_header, text_at, without
from .kit.references import ids_at


class GitHub(BodySigned):
    """JSON or form deliveries. ``secret`` is the webhook's secret."""

    referenced_id_paths = (
        "issue",
        "pull_request",
        "discussion",
        "comment",
        "release",
        "deployment",
        "check_run",
        "check_suite",
        "workflow_run",
        "workflow_job.run_id",
        "after",
        "sha",
        "pull_request.head.sha",
        "deployment.sha",
        "check_run.head_sha",
        "check_suite.head_sha",
        "workflow_run.head_sha",
        "workflow_job.head_sha",
    )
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

    def has_equivalent_content(self, first: Any, second: Any) -> bool:
        # Each App gets the event under the same GUID, with its own installation.
        return bool(without(first, "installation") == without(second, "installation"))

    def referenced_ids(self, payload: Any) -> Iterator[str]:
        yield from super().referenced_ids(payload)
        if repository := text_at(payload, "repository.full_name"):
            numbers = ids_at(payload, ("issue.number", "pull_request.number", "discussion.number"))
            yield from (f"{repository}#{number}" for number in numbers)

    def delivery_composer(self) -> Composer[Any]:
        return _GitHubComposer(self)


class _GitHubComposer(Composer[GitHub]):
    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        name, _, action = (event_type or "").partition(".")
        return json_delivery(
            overlay(payload, {"action": action or None}),
            {"X-GitHub-Delivery": event_id, "X-GitHub-Event": name or None},
        )
