"""The manual's recipes, against signatures made here from the vendors' descriptions."""

import ast
import hmac
import json
import time
from pathlib import Path

import pytest
import requests
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from samples import own_providers
from webhooks import providers

from .suite import ProviderSuite

KEYS_URL = "https://warehouse.example/keys"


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


def test_the_sample_imports_only_public_names():
    nodes = ast.walk(ast.parse(Path(own_providers.__file__).read_text()))
    (ours,) = [it for it in nodes if isinstance(it, ast.ImportFrom) and "webhooks" in it.module]
    assert ours.module == "webhooks.providers"
    assert {it.name for it in ours.names} <= set(providers.__all__)


class TestWarehouse(ProviderSuite):
    provider = own_providers.Warehouse(KEYS_URL)
    signature_headers = ("X-Signature", "X-Sent-At")
    sample = [
        {"id": "w1", "kind": "shipped", "at": 1797000000, "parcel": {"grams": 250, "order": 7}}
    ]
    references = {"7"}
    expected = ("w1", "shipped", "2026-12-11T14:40:00+00:00", {"grams": 250})
    test_vectors = None

    def verifier(self):
        self.publish(*(stand_in.private_key for stand_in, _ in self.signers))
        return own_providers.Warehouse(KEYS_URL)

    def publish(self, *keys):
        listed = [key.public_key().public_bytes_raw().hex() for key in keys]
        self.vendor.upsert("GET", KEYS_URL, json={"keys": listed})

    def changed_sample(self):
        return [{**self.sample[0], "parcel": {"grams": 900}}]

    def test_a_signature_made_here_verifies_and_gets_the_providers_own_answer(self, events):
        key, stamp, body = Ed25519PrivateKey.generate(), int(time.time()), json.dumps(self.sample)
        self.publish(key)
        signature = key.sign(f"{self.secrets[0]}.{stamp}.{body}".encode()).hex()
        headers = {"X-Sent-At": str(stamp), "X-Signature": signature}
        answer = self.post(providers.Delivery(body.encode(), headers))
        assert (answer.status_code, answer.text, len(events)) == (200, "RECEIVED", 1)

    def test_the_handshake_is_a_get_and_stores_nothing(self, events):
        answer = self.shop.client.get("/webhooks/source?challenge=<b>")
        assert (answer.status_code, answer.text, answer.mimetype) == (200, "<b>", "text/plain")
        assert self.shop.client.get("/webhooks/source").status_code == 401
        assert self.shop.states() == {}

    def test_a_broken_element_is_kept_and_holds_up_no_other(self, events):
        batch = [*self.sample, {"note": "no ID"}, {**self.sample[0], "id": "w2"}]
        assert self.post(self.signed(batch)).status_code == 200
        assert ([event.id for event in events], len(self.shop.states())) == (["w1", "w2"], 3)

    @pytest.mark.parametrize(
        "outage", [{"status": 500}, {"body": requests.ConnectionError()}, {"body": "<html>"}]
    )
    def test_a_key_server_that_is_down_gives_503_and_the_retry_is_handled(self, events, outage):
        self.vendor.replace("GET", KEYS_URL, **outage)
        answer = self.post(self.signed())
        assert (answer.status_code, answer.json["detail"]) == (503, "The key server is down.")
        assert self.shop.states() == {}
        self.publish(self.signers[0][0].private_key)
        assert (self.post(self.signed()).status_code, len(events)) == (200, 1)

    def test_deliver_uses_the_id_and_type_and_fetches_no_key(self, events):
        self.shop.deliver(self.sample[0], "source", id="z2", type="lost")
        assert [(event.id, event.type) for event in events] == [("z2", "lost")]
        assert not self.vendor.calls
