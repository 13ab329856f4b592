"""Providers that sign with a private key which the user does not hold."""

import copy
from typing import Any, Generic, TypeVar

from ...errors import CannotSign
from .base import Provider
from .signing import Timed

Key = TypeVar("Key")


class VendorSigned(Timed, Provider, Generic[Key]):
    """It cannot sign, except as the stand-in that its composer makes for tests."""

    _private_key: Key | None = None

    # None of these providers is known to sign a retry afresh, so any limit could lose an event.
    def __init__(self, *, tolerance: float | None = None) -> None:
        super().__init__(tolerance=tolerance)

    def _signing_key(self) -> Key:
        if self._private_key is None:
            raise CannotSign(
                f"Only {type(self).__name__} holds the private key that signs its webhooks. "
                "In tests, use webhooks.testing.deliver."
            )
        return self._private_key


Signer = TypeVar("Signer", bound=VendorSigned[Any])


def with_private_key(provider: Signer, key: object) -> Signer:
    """A copy of ``provider`` that can sign. The original is left unable to."""
    stand_in = copy.copy(provider)
    stand_in._private_key = key
    return stand_in
