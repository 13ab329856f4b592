"""The manual's recipes, against signatures made here from the vendors' descriptions."""

import hmac
import json
import time

import pytest

from samples import own_providers


@pytest.mark.parametrize(
    ("recipe", "header", "digest", "payload"),
    [
        ("paystack", "x-paystack-signature", "sha512", {"event": "paid", "data": {"id": 7}}),
        ("lemon_squeezy", "X-Signature", "sha256", {"meta": {"event_name": "paid"}, "data": {}}),
        ("checkout_com", "Cko-Signature", "sha256", {"id": "evt_1", "type": "paid"}),
    ],
)
def test_hmac_settings(lite, recipe, header, digest, payload):
    seen, body = [], json.dumps(payload).encode()
    lite.source("it", getattr(own_providers, recipe), secret="key").on("paid")(seen.append)

    def post(key):
        headers = {header: hmac.new(key, body, digest).hexdigest()}
        return lite.client.post("/webhooks/it", data=body, headers=headers).status_code

    assert [post(b"key"), post(b"key"), post(b"other")] == [200, 200, 401]
    assert [event.payload for event in seen] == [payload]


def test_the_subclass(lite):
    lite.ledger("it", own_providers.Warehouse(), secret="key")

    def post(events, age=0):
        body, stamp = json.dumps({"events": events}), str(int(time.time()) - age)
        signature = hmac.new(b"key", f"{stamp}.{body}".encode(), "sha256").hexdigest()
        headers = {"X-Sent-At": stamp, "X-Signature": signature}
        return lite.client.post("/webhooks/it", data=body, headers=headers).status_code

    events = [{"id": each, "kind": "shipped", "at": 1797000000} for each in "ab"]
    assert [post(events, age=400), post([{}]), post(events)] == [401, 400, 200]
    assert lite.effects() == ["a", "b"]
