from coinbase_commerce.webhook import Webhook

from webhooks.providers import CoinbaseCommerce
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


class TestCoinbaseCommerce(ProviderSuite):
    name = "coinbase_commerce"
    provider = CoinbaseCommerce()
    signature_headers = ("X-CC-Webhook-Signature",)
    references = {"SAMPLE42"}
    expected = (
        "event-sample-1",
        "charge:confirmed",
        "2026-12-11T14:40:00+00:00",
        {"code": "SAMPLE42"},
    )

    def changed_sample(self):
        return overlay(self.sample, {"event.data.pricing.local.amount": "1.00"})

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        signature = ours.headers["X-CC-Webhook-Signature"]
        event = Webhook.construct_event(ours.body.decode(), signature, self.secrets[0])
        assert event.id == self.expected[0]

    def test_a_later_attempt_and_the_bare_event_are_duplicates(self, events):
        self.post(self.signed())
        for again in ({**self.sample, "id": "other", "attempt_number": 2}, self.sample["event"]):
            assert self.post(self.signed(again)).headers["Idempotent-Replayed"] == "true"
