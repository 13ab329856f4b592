"""Providers that sign nothing, and send a user and a password by HTTP Basic authentication."""

from dataclasses import replace

from ...errors import MissingSignature
from .base import Answer, Delivery, Provider
from .signing import encode, matches

_HEADER = "Authorization"


class BasicAuthenticated(Provider):
    """Checks and sends the credentials. The secret is ``user:password`` in plain text."""

    credential_header_names = (_HEADER,)

    def verify(self, delivery: Delivery, secret: str) -> bool:
        scheme, _, credentials = delivery.header(_HEADER).partition(" ")
        if scheme.lower() != "basic":
            raise MissingSignature(f"the {_HEADER} header does not hold Basic credentials")
        return matches(secret.encode(), [credentials], "base64")

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        return delivery.with_headers({_HEADER: f"Basic {encode(secret.encode(), 'base64')}"})

    def check_secret_format(self, secret: str) -> None:
        if ":" not in secret or secret == ":":
            raise ValueError("it must be user:password, in plain text")

    def adapt_usual_answer(self, usual: Answer) -> Answer:
        if usual.status != 401:
            return usual
        # Some HTTP clients send their credentials only after this challenge.
        challenge = {"WWW-Authenticate": 'Basic realm="webhooks", charset="UTF-8"'}
        return replace(usual, headers={**usual.headers, **challenge})
