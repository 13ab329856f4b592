"""Senders that sign with a private key which the user does not hold."""

import copy
from typing import Generic, Self, TypeVar

from ...errors import CannotSign
from .base import Provider
from .signing import Timed

Key = TypeVar("Key")


class VendorSigned(Timed, Provider, Generic[Key]):
    """Only a twin from ``_stand_in`` can sign."""

    _private_key: Key | None = None

    # None of these senders is known to sign a retry afresh, so any limit could lose an event.
    def __init__(self, *, tolerance: float | None = None) -> None:
        super().__init__(tolerance=tolerance)

    def _signing_key(self) -> Key:
        if self._private_key is None:
            raise CannotSign(
                f"Only {type(self).__name__} holds the private key that signs its webhooks. "
                "In tests, use webhooks.testing.deliver."
            )
        return self._private_key

    def _twin(self, key: Key) -> Self:
        twin = copy.copy(self)
        twin._private_key = key
        return twin
