import json

from Adyen.util import is_valid_hmac_payload

from webhooks.providers import AdyenPlatform
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


class TestAdyenPlatform(ProviderSuite):
    name = "adyen_platform"
    provider = AdyenPlatform()
    secrets = ("A1" * 32, "b2" * 32, "C3" * 32)
    signature_headers = ("HmacSignature",)
    references = {"SAMPLETRANSFER01"}
    expected = (
        None,
        "balancePlatform.transfer.created",
        "2026-12-11T14:40:00+00:00",
        {"id": "SAMPLETRANSFER01"},
    )

    def changed_sample(self):
        return overlay(self.sample, {"data.amount.value": 1})

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        assert is_valid_hmac_payload(ours.headers["HmacSignature"], self.secrets[0], ours.body)

    def test_the_same_json_in_another_layout_is_a_duplicate(self, events):
        self.post(self.signed())
        answer = self.post(self.signed(json.dumps(self.sample, indent=1, sort_keys=True).encode()))
        assert (answer.text, answer.headers["Idempotent-Replayed"]) == ("[accepted]", "true")

    def test_a_management_event_has_its_time_elsewhere(self, events):
        payload = {"createdAt": "2026-12-11T15:40:00+01:00", "data": {"merchantId": "Outlet"}}
        self.shop.deliver(payload, "source", type="merchant.created")
        assert (events[0].type, events[0].data) == ("merchant.created", payload["data"])
        assert events[0].occurred_at.isoformat() == self.expected[2]
