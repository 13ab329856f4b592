import json

import stripe

from webhooks.providers import Delivery, Stripe
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


class TestStripe(ProviderSuite):
    name = "stripe"
    provider = Stripe()
    signature_headers = ("Stripe-Signature",)
    references = {"pi_sample_1", "cus_sample_1"}
    expected = (
        "evt_sample_payment_1",
        "payment_intent.succeeded",
        "2026-12-11T14:40:00+00:00",
        {"amount": 4200},
    )

    def changed_sample(self):
        return overlay(self.sample, {"data.object.amount": 1})

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        header = ours.headers["Stripe-Signature"]
        assert (
            stripe.Webhook.construct_event(ours.body, header, self.secrets[0]).id
            == self.expected[0]
        )

    def test_we_accept_what_the_sdk_signs(self, events):
        body = json.dumps(self.sample, ensure_ascii=False)
        header = stripe.WebhookSignature.generate_signature_header(body, self.secrets[0])
        assert self.post(Delivery(body.encode(), {"Stripe-Signature": header})).status_code == 200

    def test_data_is_not_compared_across_api_versions(self, events):
        self.post(self.signed())
        upgraded = overlay(self.sample, {"api_version": "2027-01-01", "data.object.new": 1})
        assert self.post(self.signed(upgraded)).headers["Idempotent-Replayed"] == "true"
        assert self.post(self.signed({**upgraded, "livemode": True})).status_code == 422

    def test_a_thin_ping(self, events):
        ping = {"id": "evt_1", "type": "v2.ping", "created": "2026-12-11T14:40:00.500Z", "data": {}}
        assert self.post(self.signed(ping)).status_code == 200
        assert events[0].payload == events[0].data == ping
        assert events[0].occurred_at.isoformat() == "2026-12-11T14:40:00.500000+00:00"
