"""Providers that have no built-in class: three that are settings of HMAC, and two of our own."""

import copy
import json
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import requests
from cryptography.exceptions import InvalidSignature as Mismatch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from webhooks.providers import (
    HMAC,
    Answer,
    CannotSign,
    Composer,
    Defect,
    Delivery,
    InvalidSignature,
    NotAnEvent,
    ParsedEvent,
    Provider,
    Unavailable,
)

# [settings]
paystack = HMAC("X-Paystack-Signature", type="event", data="data", digest="sha512")
lemon_squeezy = HMAC("X-Signature", type="meta.event_name")
checkout_com = HMAC("Cko-Signature", id="id", type="type")
# [/settings]


class Warehouse(Provider):
    """A made-up provider that signs batches with Ed25519. ``secret`` is your account's ID."""

    accepted_http_methods = ("GET", "POST")
    referenced_id_paths = ("parcel.order",)
    tolerance = 300

    def __init__(self, keys_url: str) -> None:
        self.keys_url = keys_url
        self.keys: list[Ed25519PublicKey] = []
        self.keys_expire = 0.0
        self.private_key: Ed25519PrivateKey | None = None  # only a stand-in has one

    def answer_unsigned_handshake(self, delivery: Delivery, secret: str) -> Answer | None:
        if delivery.method == "POST":
            return None
        challenge = dict(parse_qsl(urlsplit(delivery.url).query)).get("challenge")
        if not challenge:
            raise InvalidSignature("a GET must have a challenge")
        # The text is a stranger's, so no browser may take it for a page.
        return Answer(200, challenge.encode(), "text/plain", {"X-Content-Type-Options": "nosniff"})

    def verify(self, delivery: Delivery, secret: str) -> bool:
        signature = bytes.fromhex(delivery.header("X-Signature"))  # any exception gives 401
        age = int(delivery.now) - int(delivery.header("X-Sent-At"))
        if abs(age) > self.tolerance:
            when = "past" if age > 0 else "future"
            raise InvalidSignature(f"the signed time is {abs(age)} s in the {when}")
        for key in self.public_keys():
            try:
                key.verify(signature, signed_text(delivery, secret))
            except Mismatch:
                continue
            return True
        return False

    def public_keys(self) -> list[Ed25519PublicKey]:
        if self.private_key:
            return [self.private_key.public_key()]
        if time.monotonic() >= self.keys_expire:
            try:
                response = requests.get(self.keys_url, timeout=5)
                response.raise_for_status()
                listed = [bytes.fromhex(each) for each in response.json()["keys"]]
                self.keys = [Ed25519PublicKey.from_public_bytes(each) for each in listed]
            except (requests.RequestException, LookupError, TypeError, ValueError) as error:
                raise Unavailable("the key server is down") from error  # 503, so it is retried
            self.keys_expire = time.monotonic() + 300
        return self.keys

    def parse(self, delivery: Delivery) -> list[ParsedEvent | Defect]:
        if not isinstance(delivery.json, list):
            raise NotAnEvent("the body is not a list of events")
        return [event_or_defect(each) for each in delivery.json]

    def data(self, payload: Any) -> Any:
        return payload.get("parcel", payload)

    def adapt_usual_answer(self, usual: Answer) -> Answer:
        # Warehouse retries until it reads this word.
        if usual.status == 200:
            return replace(usual, body=b"RECEIVED", content_type="text/plain")
        return usual

    def sign(self, delivery: Delivery, secret: str) -> Delivery:
        if not self.private_key:
            raise CannotSign("Only Warehouse holds the private key.")
        delivery = delivery.with_headers({"X-Sent-At": str(int(delivery.now))})
        signature = self.private_key.sign(signed_text(delivery, secret))
        return delivery.with_headers({"X-Signature": signature.hex()})

    def delivery_composer(self) -> "WarehouseComposer":
        return WarehouseComposer(self)


def signed_text(delivery: Delivery, account: str) -> bytes:
    # One key signs for all customers, so the account shows that the batch is meant for you.
    return f"{account}.{delivery.header('X-Sent-At')}.".encode() + delivery.body


def event_or_defect(element: Any) -> ParsedEvent | Defect:
    try:
        occurred_at = datetime.fromtimestamp(element["at"], UTC)
        return ParsedEvent(element["id"], element["kind"], element, occurred_at)
    except (LookupError, TypeError, ValueError, OverflowError, OSError):
        return Defect(element, "an event needs an id, a kind and a Unix time")


class WarehouseComposer(Composer[Warehouse]):
    """Lets tests call ``deliver(client, "warehouse", event, id=..., type=...)``."""

    def compose(self, payload: Any, event_id: str | None, event_type: str | None) -> Delivery:
        batch = copy.deepcopy(payload if isinstance(payload, list) else [payload])
        for name, value in (("id", event_id), ("kind", event_type)):
            if value is not None and batch:
                batch[0][name] = value
        return Delivery(json.dumps(batch).encode(), {"Content-Type": "application/json"})

    def stand_in(self, secret: str) -> tuple[Warehouse, str]:
        stand_in = copy.copy(self.provider)
        stand_in.private_key = Ed25519PrivateKey.generate()
        return stand_in, secret


class Courier(HMAC):
    """A made-up provider that asks for a price, and wants its question's ID in the answer."""

    def __init__(self) -> None:
        super().__init__("X-Signature", id="id", type="type")

    def parse(self, delivery: Delivery) -> list[ParsedEvent]:
        if delivery.json["type"] == "quote" and not delivery.has_reply("quote"):
            raise NotAnEvent("a quote needs a reply")
        return super().parse(delivery)

    def adapt_reply(self, reply: Answer, payload: Any) -> Answer:
        return replace(reply, headers={**reply.headers, "X-In-Reply-To": payload["id"]})
