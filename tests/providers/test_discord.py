from discord_interactions import verify_key

from webhooks.providers import Discord
from webhooks.providers.kit.payloads import overlay

from .vendor_suite import VendorSuite

PING = {"version": 1, "application_id": "900000000000000001", "type": 0}


class TestDiscord(VendorSuite):
    name = "discord"
    provider = Discord()
    secrets = tuple(Discord().delivery_composer().stand_in("")[1] for _ in range(3))
    unusable = ("a.bot.token", "ab" * 31)
    signature_headers = ("X-Signature-Ed25519", "X-Signature-Timestamp")
    references = {"900000000000001001", "900000000000000007"}
    expected = (None, "ENTITLEMENT_CREATE", "2026-12-11T14:40:00+00:00", {"consumed": False})
    ok = 204

    def changed_sample(self):
        return overlay(self.sample, {"event.data.sku_id": "1"})

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        signature, stamp = (ours.headers[name] for name in self.signature_headers)
        assert verify_key(ours.body, signature, stamp, self.known_secrets()[0])

    def test_a_ping_is_answered_only_if_it_is_signed(self, events):
        answer = self.post(self.signed(PING))
        assert (answer.status_code, answer.data) == (204, b"")
        assert answer.content_type == "application/json"
        self.assert_refused(self.signed(PING, secret=2))

    def test_key_order_does_not_make_a_new_event(self, events):
        self.post(self.signed())
        answer = self.post(self.signed(dict(reversed(self.sample.items()))))
        assert (answer.headers["Idempotent-Replayed"], len(events)) == ("true", 1)
