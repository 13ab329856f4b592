from gocardless_pro import webhooks as sdk

from webhooks.providers import GoCardless
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


class TestGoCardless(ProviderSuite):
    name = "gocardless"
    provider = GoCardless()
    signature_headers = ("Webhook-Signature",)
    references = {"PMSAMPLE0001"}
    expected = (
        "EVSAMPLE0001",
        "payments.confirmed",
        "2026-12-11T14:40:00+00:00",
        {"payment": "PMSAMPLE0001"},
    )

    def changed_sample(self):
        return overlay(self.sample["events"][0], {"links.payment": "PMOTHER"})

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        parsed = sdk.parse(ours.body, self.secrets[0], ours.headers["Webhook-Signature"])
        assert [event.id for event in parsed] == ["EVSAMPLE0001", "EVSAMPLE0002"]

    def test_bad_elements_and_a_regrouped_redelivery(self, events):
        first, second = self.sample["events"]
        for number, elements in enumerate(([7, {"id": "EV3"}, first], [second, first])):
            body = {"events": elements, "meta": {"webhook_id": f"WB{number}"}}
            assert self.post(self.signed(body)).status_code == 200
        assert [event.payload for event in events] == [first, second]
        assert len(self.shop.states("--state", "dead")) == 2
        assert self.shop.states("--state", "conflict") == {}

    def test_resource_metadata_is_not_compared(self, events):
        self.post(self.signed())
        edited = overlay(self.sample["events"][0], {"resource_metadata.order": "1002"})
        assert self.post(self.signed(edited)).headers["Idempotent-Replayed"] == "true"

    def test_an_empty_batch_is_acknowledged(self, events):
        assert (self.post(self.signed({"events": []})).status_code, events) == (200, [])

    def test_a_given_id_and_type_go_to_the_first_event(self, events):
        self.shop.deliver(self.sample, "source", id="EV9", type="refunds.paid")
        assert [(event.id, event.type) for event in events] == [
            ("EV9", "refunds.paid"),
            ("EVSAMPLE0002", "mandates.cancelled"),
        ]
