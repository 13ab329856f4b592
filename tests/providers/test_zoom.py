import hmac

import pytest
import time_machine

from webhooks.errors import InvalidSignature, NotAnEvent
from webhooks.providers import Delivery, Zoom
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite


def handshake(token="plain"):
    return {"event": "endpoint.url_validation", "payload": {"plainToken": token}}


class TestZoom(ProviderSuite):
    name = "zoom"
    provider = Zoom()
    signature_headers = ("x-zm-signature", "x-zm-request-timestamp")
    references = {"81000001042", "sample-host"}
    expected = (None, "meeting.ended", "2026-12-11T14:40:00+00:00", {"duration": 30})

    def changed_sample(self):
        return overlay(self.sample, {"payload.object.duration": 1})

    def test_the_handshake_is_answered_with_the_secret_that_signed_it(self, events):
        proof = hmac.digest(self.secrets[1].encode(), b"plain", "sha256").hex()
        answer = self.post(self.signed(handshake(), secret=1))
        assert answer.json == {"plainToken": "plain", "encryptedToken": proof}
        assert self.shop.states() == {}

    def test_a_stranger_gets_nothing_signed(self, events):
        signed = self.signed(handshake("v0:1797000000:{}"), secret=2)
        self.assert_refused(signed)
        self.assert_refused(Delivery(signed.body))

    @pytest.mark.parametrize("token", [None, {}, "\ud800"])
    def test_a_handshake_with_an_unusable_token(self, events, token):
        assert self.post(self.signed(handshake(token))).status_code == 400

    def test_a_captured_handshake_is_not_an_event(self):
        with pytest.raises(NotAnEvent, match="handshake"):
            self.provider.parse(self.provider.delivery_composer().compose(handshake(), None, None))

    def test_a_tolerance_can_be_asked_for(self, events):
        with time_machine.travel(1797000000, tick=False):
            old = self.signed()
        later = Delivery(old.body, old.headers, now=1797000301)
        with pytest.raises(InvalidSignature, match="301 s in the past"):
            Zoom(tolerance=300).verify(later, self.secrets[0])
