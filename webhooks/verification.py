"""Deciding whether a request came from the provider."""

from collections.abc import Sequence

from .errors import InvalidSignature, NotAnEvent, Unavailable
from .providers.base import Delivery, Provider


def verified_secret(provider: Provider, delivery: Delivery, secrets: Sequence[str]) -> str:
    """Which of ``secrets`` signed ``delivery``. Raises :class:`InvalidSignature` if none did."""
    causes: list[str] = []
    outage = None
    for secret in secrets:
        try:
            if provider.verify(delivery, secret) is True:
                return secret
            causes.append("the signature does not match")
        except (InvalidSignature, NotAnEvent) as error:
            causes.append(str(error))
        except Unavailable as error:
            outage = error
        except Exception as error:
            # Only its kind is told: a verifier's own message might hold the expected signature.
            causes.append(f"the signature could not be checked ({type(error).__name__})")
    raise outage or InvalidSignature("; ".join(dict.fromkeys(causes)))
