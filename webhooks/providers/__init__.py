"""The senders that a source can listen to, and the parts for adding another."""

from ..errors import InvalidSignature, NotAnEvent
from .base import Delivery, ParsedEvent, Provider
from .body_hmac import HMAC
from .github import GitHub
from .standard_webhooks import StandardWebhooks
from .stripe import Stripe

__all__ = [
    "HMAC",
    "Delivery",
    "GitHub",
    "InvalidSignature",
    "NotAnEvent",
    "ParsedEvent",
    "Provider",
    "StandardWebhooks",
    "Stripe",
]
