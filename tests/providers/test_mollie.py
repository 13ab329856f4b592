from mollie.utils.webhooks.signature_validator import SignatureValidator

from webhooks.providers import Delivery, Mollie
from webhooks.providers.kit.payloads import overlay, without

from .suite import ProviderSuite


class TestMollie(ProviderSuite):
    name = "mollie"
    provider = Mollie()
    signature_headers = ("X-Mollie-Signature",)
    references = {"pl_sample1"}
    expected = (
        "event_sample1",
        "payment-link.paid",
        "2026-12-11T14:40:00+00:00",
        {"id": "pl_sample1"},
    )

    def changed_sample(self):
        return overlay(self.sample, {"_embedded.entity.amount.value": "1.00"})

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        signature = ours.headers["X-Mollie-Signature"]
        assert SignatureValidator(self.secrets[0]).validate_payload(ours.body.decode(), signature)

    def test_a_classic_call_is_told_why_it_is_refused(self, events, caplog):
        self.assert_refused(Delivery(b"id=tr_1"))
        assert "classic Mollie call" in caplog.messages[-1]

    def test_a_retry_with_a_fresher_entity_is_a_duplicate(self, events):
        self.post(self.signed())
        fresher = overlay(self.sample, {"_embedded.entity.archived": True})
        assert self.post(self.signed(fresher)).headers["Idempotent-Replayed"] == "true"

    def test_without_an_entity_data_is_the_payload(self, events):
        self.post(self.signed(without(self.sample, "_embedded")))
        assert events[0].data["entityId"] == "pl_sample1"
