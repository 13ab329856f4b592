import hashlib
import hmac
from datetime import UTC, datetime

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


NOON = datetime(2026, 12, 11, 12, tzinfo=UTC)
PAYLOAD = {"order": {"lines": [1], "unix": 1796990400, "iso": "2026-12-11T13:00:00+01:00"}}


@pytest.mark.parametrize(
    ("data", "occurred_at", "expected"),
    [
        ("order.lines", "order.unix", ([1], NOON)),
        ("order", "order.iso", (PAYLOAD["order"], NOON)),
        (lambda it: it.json["order"]["lines"], lambda it: it.headers["X-At"], ([1], NOON)),
        (None, lambda it: NOON, (PAYLOAD, NOON)),
        ("missing", "order.lines", (PAYLOAD, None)),
    ],
)
def test_the_data_and_the_time_may_be_paths_or_functions(lite, data, occurred_at, expected):
    seen, provider = [], HMAC("X-Sig", data=data, occurred_at=occurred_at)
    lite.source("it", provider, secret="k").on("*")(seen.append)
    lite.deliver(PAYLOAD, "it", headers={"X-At": "1796990400"})
    assert [(event.data, event.occurred_at) for event in seen] == [expected]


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
