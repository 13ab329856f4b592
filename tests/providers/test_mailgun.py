import json
from dataclasses import replace

import pytest
from mailgun.security import SecurityGuard

from webhooks.providers import Mailgun
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite

REUSED_BLOCK = "altered_event_data_still_verifies"


def edited(delivery, values):
    return replace(delivery, body=json.dumps(overlay(delivery.json, values)).encode())


class TestMailgun(ProviderSuite):
    name = "mailgun"
    provider = Mailgun()
    references = {"receipt-1001@example.com"}
    expected = (
        "sample-delivery-1:1797000000.25",
        "delivered",
        "2026-12-11T14:40:00.250000+00:00",
        {"recipient": "customer@example.com"},
    )
    nonsense = 401

    def changed_sample(self):
        return overlay(self.sample, {"event-data.recipient": "other@example.com"})

    def tampered(self, delivery):
        return edited(delivery, {"signature.token": "another"})

    def source_for(self, case):
        return Mailgun(tolerance=900), case["secret"]  # the limit of the SDK that judged them

    def events_of(self, case):
        return [(f"{each['id']}:1767225599.5", each["type"]) for each in case["events"]]

    def check_verdict(self, case, *outcome):
        # The SDK accepts this one, because it remembers no tokens.
        valid = case["valid"] and case["name"] != REUSED_BLOCK
        super().check_verdict({**case, "valid": valid}, *outcome)

    def test_the_sdk_accepts_what_we_sign(self, events):
        assert SecurityGuard.verify_webhook(self.secrets[0], **self.signed().json["signature"])

    @pytest.mark.parametrize("field", ["timestamp", "token", "signature"])
    def test_a_malformed_block_is_refused(self, events, field):
        for value in ("", "\ud800", "9" * 5000, [], 1.5):
            self.assert_refused(edited(self.signed(), {f"signature.{field}": value}))

    def test_the_block_is_neither_payload_nor_content(self, events):
        first, second = self.signed(), self.signed()
        assert first.json["signature"]["token"] != second.json["signature"]["token"]
        self.post(first)
        for again in (first, second):
            assert self.post(again).headers["Idempotent-Replayed"] == "true"
        assert [event.payload for event in events] == [self.sample]

    def test_a_used_token_is_refused_with_another_event(self, events):
        good = self.signed()
        self.post(good)
        other = edited(good, {"event-data.id": "another"})
        stamp, token = (good.json["signature"][name] for name in ("timestamp", "token"))
        shifted = {"signature.timestamp": stamp[:-1], "signature.token": stamp[-1] + token}
        for delivery in (other, edited(other, shifted)):
            answer = self.post(delivery)
            assert (answer.status_code, len(events)) == (401, 1)
            assert "first used for other content" in answer.text

    def test_the_parent_accounts_signature_verifies(self, events):
        good = self.signed()
        ours = good.json["signature"]["signature"]
        theirs = edited(good, {"signature.signature": "ab" * 32})
        self.assert_refused(edited(theirs, {"signature.parent-signature": "cd" * 32}))
        assert self.post(edited(theirs, {"signature.parent-signature": ours})).status_code == 200

    def test_the_same_id_on_another_day_is_another_event(self, events):
        self.post(self.signed())
        self.post(self.signed(overlay(self.sample, {"event-data.timestamp": 1797086400.25})))
        assert len(events) == 2

    def test_event_data_alone_with_a_given_id_and_type(self, events):
        self.shop.deliver({"timestamp": 5}, "source", id="a:b", type="opened")
        assert [(event.id, event.type) for event in events] == [("a%3Ab:5", "opened")]
