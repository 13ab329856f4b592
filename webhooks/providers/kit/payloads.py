"""Reading payloads in which any field may be missing, null or of another type."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ...errors import NotAnEvent
from ...model.exact_json import plain
from .base import Delivery, MissingEventHeader

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode
# The years 2001 to 5138 in milliseconds. As seconds, these are beyond any date.
_MILLISECONDS = (10**12, 10**14)


def dig(payload: Any, path: str) -> Any:
    """The value at a dotted path, or ``None``."""
    for step in path.split("."):
        if isinstance(payload, dict):
            payload = payload.get(step)
        elif isinstance(payload, list) and step.isdecimal() and int(step) < len(payload):
            payload = payload[int(step)]
        else:
            return None
    return payload


def as_text(value: Any) -> str:
    """A string or a whole number as text; anything else is empty."""
    return str(value) if type(plain(value)) in (str, int) else ""


def text_at(payload: Any, path: str) -> str:
    return as_text(dig(payload, path))


def required(payload: Any, path: str) -> str:
    if value := text_at(payload, path):
        return value
    raise NotAnEvent(f"the event has no {path!r}")


def required_header(delivery: Delivery, name: str) -> str:
    """An unsigned header that names the event."""
    if value := delivery.headers.get(name):
        return value
    raise MissingEventHeader(f"the {name} header is missing")


def as_object(payload: Any) -> dict[str, Any]:
    if isinstance(payload, dict):
        return payload
    raise NotAnEvent("the event is not a JSON object")


def resource(payload: Any, *paths: str) -> Any:
    """The first of ``paths`` that holds an object, else the payload."""
    return next((it for path in paths if isinstance(it := dig(payload, path), dict)), payload)


def without(payload: Any, *names: str) -> Any:
    if not isinstance(payload, dict):
        return payload
    return {name: value for name, value in payload.items() if name not in names}


def overlay(payload: Any, values: Mapping[str, Any]) -> Any:
    """A copy of ``payload`` with values put at dotted paths. ``None`` leaves a path alone."""
    for path, value in values.items():
        if value is not None and isinstance(payload, dict):
            name, _, rest = path.partition(".")
            inner = overlay(payload.get(name) or {}, {rest: value}) if rest else value
            payload = {**payload, name: inner}
    return payload


def moment(value: Any, *, per_second: int = 1) -> datetime | None:
    """A Unix time or an ISO 8601 text (UTC unless it says otherwise). Nonsense gives ``None``."""
    try:
        if type(plain(value)) in (int, float):
            if _MILLISECONDS[0] <= value < _MILLISECONDS[1]:
                per_second = 1000
            return datetime.fromtimestamp(value / per_second, UTC)
        parsed = datetime.fromisoformat(value)
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (TypeError, ValueError, OverflowError, OSError):
        return None


def payload_digest(payload: Any) -> str:
    """SHA-256 in hex, whatever the whitespace and key order. Stored, so it can never change."""
    return hashlib.sha256(_canonical(payload).encode()).hexdigest()
