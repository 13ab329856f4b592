import pytest
import razorpay

from webhooks.providers import Razorpay
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


class TestRazorpay(ProviderSuite):
    name = "razorpay"
    provider = Razorpay()
    signature_headers = ("X-Razorpay-Signature",)
    references = {"pay_sample1", "order_sample1"}
    expected = (None, "payment.captured", "2026-12-11T14:40:00+00:00", {"amount": 4200})

    def changed_sample(self):
        return overlay(self.sample, {"payload.payment.entity.amount": 1})

    def events_of(self, case):
        return [(None, event["type"]) for event in case["events"]]

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        assert razorpay.Client().utility.verify_webhook_signature(
            ours.body.decode(), ours.headers["X-Razorpay-Signature"], self.secrets[0]
        )

    def test_another_id_header_makes_no_new_event(self, events):
        for event_id in ("first", "second"):
            answer = self.post(self.signed().with_headers({"X-Razorpay-Event-Id": event_id}))
        assert (answer.headers["Idempotent-Replayed"], len(events)) == ("true", 1)

    @pytest.mark.parametrize(
        ("event_type", "contains", "subject"),
        [
            ("order.paid", ["payment", "order"], "order"),
            ("payment.dispute.won", ["payment", "dispute"], "dispute"),
            ("payment.downtime.started", ["payment.downtime"], "payment.downtime"),
            ("product.route.activated", ["merchant_product"], "merchant_product"),
        ],
    )
    def test_data_is_the_entity_that_the_type_names(self, events, event_type, contains, subject):
        entities = {name: {"entity": {"entity": name}} for name in contains}
        self.post(self.signed({"event": event_type, "contains": contains, "payload": entities}))
        assert events[0].data == {"entity": subject}
