import hashlib
import hmac

import pytest

from webhooks import ConfigurationError
from webhooks.providers import HMAC, Delivery, ParsedEvent, Provider

from .suite import ProviderSuite


class TestHMAC(ProviderSuite):
    name = "standard_webhooks"
    provider = HMAC(
        "X-Sig", id="data.id", type="type", digest="sha512", encoding="base64", prefix="s="
    )
    signature_headers = ("X-Sig",)
    expected = ("inv_sample_1", "invoice.paid", None, {"type": "invoice.paid"})
    test_vectors = None


def test_the_id_may_be_a_function_and_defaults_to_the_digest(lite):
    lite.source("header", HMAC("X-Sig", id=lambda delivery: delivery.headers["X-Id"]), secret="k")
    lite.source("digest", HMAC("X-Sig"), secret="k")
    headers = {"X-Sig": hmac.new(b"k", b'{"n":1}', "sha256").hexdigest()}

    def post(source, **more):
        return lite.client.post(f"/webhooks/{source}", data=b'{"n":1}', headers=headers | more)

    assert post("header", X_Id="7").json == {"received": ["7"]}
    assert post("header").status_code == 400
    assert post("digest").json == {"received": [hashlib.sha256(b'{"n":1}').hexdigest()]}


@pytest.mark.parametrize("option", [{"digest": "sha3"}, {"digest": "shake_128"}, {"encoding": "b"}])
def test_bad_options_are_named(option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        HMAC("X-Sig", **option)


class Custom(Provider):
    def verify(self, delivery: Delivery, secret):
        return {"yes": True, "forgot": None}[delivery.header("X-Verdict")]

    def parse(self, delivery):
        return [ParsedEvent(delivery.json["n"], "counted", delivery.json)]


@pytest.mark.parametrize(("verdict", "status"), [("yes", 200), ("forgot", 401), ("crash", 401)])
def test_a_custom_provider_needs_two_methods_and_fails_closed(lite, verdict, status):
    lite.ledger("custom", Custom())
    answer = lite.client.post("/webhooks/custom", json={"n": 5}, headers={"X-Verdict": verdict})
    assert (answer.status_code, lite.effects()) == (status, ["5"] if status == 200 else [])
