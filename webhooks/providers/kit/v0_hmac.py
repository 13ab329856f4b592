"""Providers that put an HMAC of ``v0:time:body`` in one header, and the time in another."""

from .base import Delivery
from .body_hmac import BodySigned
from .signing import Timed, mac


class V0Signed(Timed, BodySigned):
    """Verifies and signs. A subclass names the two headers, and parses."""

    _time_header: str
    _prefix = "v0="

    def verify(self, delivery: Delivery, secret: str) -> bool:
        self._check_time(delivery.header(self._time_header), delivery)
        return super().verify(delivery, secret)

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        stamped = delivery.with_headers({self._time_header: str(int(delivery.now))})
        return super().sign(stamped, secret)

    def _mac(self, delivery: Delivery, secret: str) -> bytes:
        return mac(secret, f"v0:{delivery.header(self._time_header)}:".encode() + delivery.body)
