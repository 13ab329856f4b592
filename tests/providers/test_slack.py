import pytest
from slack_sdk.signature import SignatureVerifier

from webhooks.errors import NotAnEvent
from webhooks.providers import Slack
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite

HANDSHAKE = {"type": "url_verification", "challenge": "c-123"}


class TestSlack(ProviderSuite):
    name = "slack"
    provider = Slack()
    signature_headers = ("X-Slack-Signature", "X-Slack-Request-Timestamp")
    references = {"U0SUPPORT", "C0ORDERS", "1797000000.000200"}
    expected = ("Ev0SAMPLE1", "app_mention", "2026-12-11T14:40:00+00:00", {"channel": "C0ORDERS"})

    def changed_sample(self):
        return overlay(self.sample, {"event.text": "something else"})

    def test_published(self, lite):
        self.check_published(lite)

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        assert SignatureVerifier(self.secrets[0]).is_valid_request(ours.body, dict(ours.headers))

    def test_the_handshake_is_answered_only_when_signed(self, events):
        assert self.post(self.signed(HANDSHAKE)).json == {"challenge": "c-123"}
        assert self.post(self.signed({**HANDSHAKE, "challenge": []})).status_code == 400
        self.assert_refused(self.signed(HANDSHAKE, secret=2))

    def test_a_captured_handshake_is_not_an_event(self):
        with pytest.raises(NotAnEvent, match="handshake"):
            self.provider.parse(self.provider.delivery_composer().compose(HANDSHAKE, None, None))

    def test_a_retry_for_another_installation_is_a_duplicate(self, events):
        self.post(self.signed())
        retry = {**self.sample, "authorizations": [{"team_id": "T0OTHER"}]}
        assert self.post(self.signed(retry)).headers["Idempotent-Replayed"] == "true"

    def test_rate_limit_notices_are_told_apart_by_their_content(self, events):
        for minute in (60, 60, 120):
            self.post(self.signed({"type": "app_rate_limited", "minute_rate_limited": minute}))
        assert [event.type for event in events] == ["app_rate_limited"] * 2

    def test_the_verification_token_is_not_stored(self, events):
        self.post(self.signed({**self.sample, "token": "old-credential"}))
        assert events[0].payload == self.sample

    def test_a_given_id_and_type_go_where_slack_puts_them(self, events):
        self.shop.deliver({"event": {"text": "hi"}}, "source", id="Ev1", type="message")
        assert (events[0].id, events[0].data) == ("Ev1", {"type": "message", "text": "hi"})
