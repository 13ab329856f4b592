import time_machine
from paddle_billing.Notifications import Secret, Verifier

from webhooks.providers import Paddle
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


class TestPaddle(ProviderSuite):
    name = "paddle"
    provider = Paddle()
    signature_headers = ("Paddle-Signature",)
    references = {"txn_sample_1", "ctm_sample_1"}
    expected = (
        "evt_sample_transaction_1",
        "transaction.completed",
        "2026-12-11T14:40:00+00:00",
        {"id": "txn_sample_1"},
    )

    def changed_sample(self):
        return overlay(self.sample, {"data.details.totals.total": "1"})

    @time_machine.travel(1797000000, tick=False)
    def test_the_sdk_accepts_what_we_sign(self, events):
        assert Verifier().verify(self.signed(), Secret(self.secrets[0])) is True

    def test_a_replay_under_a_new_notification_id_is_a_duplicate(self, events):
        self.post(self.signed())
        answer = self.post(self.signed({**self.sample, "notification_id": "ntf_sample_2"}))
        assert (answer.status_code, answer.headers["Idempotent-Replayed"]) == (200, "true")

    def test_unknown_items_in_the_header_are_ignored(self, events):
        ours = self.signed()
        header = f"{ours.headers['Paddle-Signature']};h2=later"
        assert self.post(ours.with_headers({"Paddle-Signature": header})).status_code == 200

    def test_the_default_tolerance_allows_for_slow_deliveries(self):
        assert Paddle().tolerance == 300
