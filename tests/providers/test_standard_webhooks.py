import json
from datetime import UTC, datetime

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
