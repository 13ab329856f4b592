import base64
import hmac
import json
from datetime import UTC, datetime

import pytest
from standardwebhooks.webhooks import Webhook, WebhookAsymmetric

from webhooks.providers import Delivery, StandardWebhooks

from .suite import ProviderSuite

PUBLIC_KEY = "whpk_11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo="


class StandardSuite(ProviderSuite):
    name = "standard_webhooks"
    signature_headers = ("webhook-id", "webhook-timestamp", "webhook-signature")
    given = {"id": "msg_1"}
    references = {"inv_sample_1"}
    expected = ("msg_1", "invoice.paid", "2026-12-11T14:40:00+00:00", {"amount": 4200})

    def source_for(self, case):
        _, secret = super().source_for(case)
        return StandardWebhooks(endpoint_id=case.get("endpoint_id")), secret

    def challenge(self):
        answer = self.post(Delivery(b"", {"webhook-challenge": "c-123"}))
        assert (answer.status_code, self.shop.states()) == (200, {})
        return answer.headers["webhook-challenge-response"]


class TestSecret(StandardSuite):
    provider = StandardWebhooks()

    def test_published(self, lite):
        self.check_published(lite)

    def test_the_library_accepts_what_we_sign(self, events):
        ours = self.signed()
        assert Webhook(self.secrets[0]).verify(ours.body, dict(ours.headers)) == self.sample

    def test_we_accept_what_the_library_signs_under_either_prefix(self, events):
        now, body = datetime.now(UTC), json.dumps(self.sample)
        for prefix in ("webhook", "svix"):
            headers = {
                f"{prefix}-id": prefix,
                f"{prefix}-timestamp": str(int(now.timestamp())),
                f"{prefix}-signature": Webhook(self.secrets[0]).sign(prefix, now, body),
            }
            assert self.post(Delivery(body.encode(), headers)).json == {"received": [prefix]}

    def test_the_challenge(self, events):
        assert self.challenge() == Webhook(self.secrets[0]).endpoint_verification_response("c-123")


class TestV1a(StandardSuite):
    provider = StandardWebhooks()
    secrets = (PUBLIC_KEY,) * 3

    def test_published(self, lite):
        self.check_published(lite, "standard_webhooks_v1a")


class TestV2a(StandardSuite):
    provider = StandardWebhooks(endpoint_id="ep_1")
    secrets = (PUBLIC_KEY,) * 3
    vectors = "standard_webhooks_v2a"

    def test_the_library_accepts_what_we_sign_and_our_challenge_response(self, events):
        library, ours = WebhookAsymmetric("ep_1", self.known_secrets()), self.signed()
        assert library.verify(ours.body, dict(ours.headers)) == self.sample
        assert self.challenge() == library.endpoint_verification_response("c-123")


@pytest.mark.parametrize(
    ("fields", "has_time"),
    [
        ({"timestamp": 1797000000000}, True),
        ({"timestamp": 1797000000}, True),
        ({"created_at": 1797000000}, True),
        ({"created_at": "2026-12-11T14:40:00.000Z"}, True),
        ({"timestamp": 1797000000000, "created_at": 1700000000}, True),
        ({"created_at": 1797000000, "type": None}, False),
        ({"timestamp": 7}, False),
        ({"timestamp": True}, False),
        ({"timestamp": 10**30}, False),
    ],
)
def test_the_time_as_each_sender_writes_it(fields, has_time):
    body = json.dumps({"type": "user.updated", "data": {}, **fields}).encode()
    (event,) = StandardWebhooks().parse(Delivery(body, {"svix-id": "msg_1"}))
    assert event.occurred_at == (datetime(2026, 12, 11, 14, 40, tzinfo=UTC) if has_time else None)


def test_latest_goes_by_a_time_in_milliseconds(lite):
    source = lite.source("clerk", StandardWebhooks(), secret="whsec_AAAA")
    source.on("user.updated", latest=lambda event: "user")(lambda event: lite.write(event.id))
    for name, stamp in (("newer", 1797000000002), ("older", 1797000000001)):
        lite.deliver({"type": "user.updated", "timestamp": stamp}, "clerk", id=name)
    assert lite.effects() == ["newer"]


@pytest.mark.parametrize("secret", ["polar_whs_abc123", "whsec_abcd1234", "chosen by the merchant"])
def test_an_older_polar_secret_works_once_it_is_encoded(lite, secret):
    lite.ledger(
        "polar", StandardWebhooks(), secret="whsec_" + base64.b64encode(secret.encode()).decode()
    )
    body, stamp = b'{"type": "order.paid"}', str(int(datetime.now(UTC).timestamp()))
    signature = hmac.digest(secret.encode(), f"m1.{stamp}.".encode() + body, "sha256")
    headers = {
        "webhook-id": "m1",
        "webhook-timestamp": stamp,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }
    assert lite.client.post("/webhooks/polar", data=body, headers=headers).status_code == 200
    assert lite.effects() == ["m1"]


def test_a_body_without_a_type_reaches_a_handler_for_everything(lite):
    source = lite.source("replicate", StandardWebhooks(), secret="whsec_AAAA")
    source.on("*")(lambda event: lite.write(event.data["status"]))
    for status in ("processing", "succeeded"):
        lite.deliver({"id": "p1", "status": status}, "replicate", id=status)
    assert lite.effects() == ["processing", "succeeded"]
