"""Providers whose one header holds a time and HMACs of that time and the body."""

from ...errors import InvalidSignature
from .base import Delivery, Provider
from .signing import Timed, labelled, mac, matches


class StampSigned(Timed, Provider):
    """Verifies and signs a header such as ``t=1,v1=ab,v1=cd``. A subclass gives the spelling."""

    _header: str
    _time_label: str
    _signature_label: str
    _item_separator: str
    #: Between the time and the body, in what is signed.
    _joiner: str

    def verify(self, delivery: Delivery, secret: str) -> bool:
        header, labels = delivery.header(self._header), (self._time_label, self._signature_label)
        stamps, offered = (labelled(header, label, self._item_separator) for label in labels)
        if not (stamps and offered):
            raise InvalidSignature(f"the {self._header} header must hold {' and '.join(labels)}")
        self._check_time(stamps[0], delivery)
        return matches(self._mac(stamps[0], delivery, secret), offered, "hex")

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        stamp = str(int(delivery.now))
        signature = self._mac(stamp, delivery, secret).hex()
        items = self._time_label + stamp, self._signature_label + signature
        return delivery.with_headers({self._header: self._item_separator.join(items)})

    def _mac(self, stamp: str, delivery: Delivery, secret: str) -> bytes:
        return mac(secret, (stamp + self._joiner).encode() + delivery.body)
