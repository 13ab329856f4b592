import base64
import json
from dataclasses import replace

import pytest
from Adyen.util import generate_notification_sig, is_valid_hmac_notification

from webhooks.errors import ConfigurationError
from webhooks.providers import Adyen
from webhooks.providers.kit.base import json_delivery
from webhooks.providers.kit.payloads import overlay

from .stored import prune_payloads
from .suite import ProviderSuite

KEYS = ("A1" * 32, "b2" * 32, "C3" * 32)


def batch(*items):
    return {"notificationItems": [{"NotificationRequestItem": item} for item in items]}


def items_of(document):
    return [element["NotificationRequestItem"] for element in document["notificationItems"]]


class TestAdyen(ProviderSuite):
    name = "adyen"
    provider = Adyen()
    secrets = KEYS
    nonsense = 401
    references = {"SAMPLE0000000001", "order:1001"}
    expected = (
        "SampleShop:AUTHORISATION:SAMPLE0000000001:true",
        "AUTHORISATION",
        "2026-12-11T14:40:00+00:00",
        {"amount": {"value": 4200, "currency": "EUR"}},
    )

    def item(self, **changes):
        return {**items_of(self.sample)[0], **changes}

    def signed_item(self, secret=0, **changes):
        return items_of(self.signed(self.item(**changes), secret).json)[0]

    def changed_sample(self):
        return overlay(self.item(), {"amount.value": 1})

    def tampered(self, delivery):
        return replace(delivery, body=delivery.body.replace(b": 4200", b": 1"))

    def events_of(self, case):
        items = items_of(json.loads(base64.b64decode(case["body_base64"])))
        return [
            (f"{item['merchantAccountCode']}:{event['id']}", event["type"])
            for item, event in zip(items, case["events"], strict=True)
        ]

    def test_the_sdk_accepts_every_item_that_we_sign(self, events):
        ours = self.signed(batch(self.item(), self.item(merchantReference="café\\:1")))
        verdicts = [is_valid_hmac_notification(item, KEYS[0]) for item in items_of(ours.json)]
        assert verdicts == [True, True]

    def test_we_accept_what_the_sdk_signs_with_null_as_an_absent_field(self, events):
        signature = generate_notification_sig(self.item(), KEYS[0]).decode()
        item = self.item(additionalData={"hmacSignature": signature}, originalReference=None)
        answer = self.post(json_delivery(batch(item)))
        assert (answer.status_code, answer.text) == (200, "[accepted]")
        assert answer.mimetype == "text/plain"
        assert events[0].payload == events[0].data == item

    @pytest.mark.parametrize("items", [[], None, {}, "", "text", [None], [{}], [[]]])
    def test_a_body_without_items_is_refused(self, events, items):
        self.assert_refused(json_delivery({"notificationItems": items}))

    def test_one_item_that_does_not_verify_refuses_the_batch(self, events):
        good, other = self.signed_item(), self.signed_item(pspReference="2")
        for bad in (self.item(), {**other, "success": "false"}, self.signed_item(2), None):
            self.assert_refused(json_delivery(batch(good, bad)))
            self.assert_refused(json_delivery(batch(bad, good)))

    def test_the_items_of_a_batch_must_share_a_key(self, events):
        items = self.signed_item(0), self.signed_item(1, pspReference="2")
        self.assert_refused(json_delivery(batch(*items)))

    @pytest.mark.parametrize("value", [["OTHER"], {"a": 1}, True, 1.5])
    def test_nothing_can_be_slipped_into_an_empty_signed_field(self, events, value):
        item = {**self.signed_item(), "originalReference": value}
        self.assert_refused(json_delivery(batch(item)))

    def test_an_item_split_at_other_colons_does_not_run_again(self, events):
        item = self.signed_item()
        moved = {**item, "merchantAccountCode": "SampleShop:order", "merchantReference": "1001"}
        assert is_valid_hmac_notification(moved, KEYS[0])
        assert self.post(json_delivery(batch(item, moved))).text == "[accepted]"
        assert (len(events), len(self.shop.states("--state", "dead"))) == (1, 1)

    def test_a_bad_item_and_a_regrouped_redelivery(self, events):
        first, second, third = (self.item(pspReference=name) for name in "123")
        for items in ((first, self.item(eventCode=""), second), (third, second)):
            assert self.post(self.signed(batch(*items))).text == "[accepted]"
        assert [event.data["pspReference"] for event in events] == ["1", "2", "3"]
        assert len(self.shop.states("--state", "dead")) == 1

    def test_unsigned_fields_are_not_compared(self, events):
        self.post(self.signed())
        later = self.item(eventDate="2026-12-12T00:00:00Z", reason="Late", additionalData={})
        answer = self.post(self.signed(later, secret=1))
        assert (answer.text, answer.headers["Idempotent-Replayed"]) == ("[accepted]", "true")

    def test_another_outcome_or_account_is_another_event(self, events):
        items = self.item(success="false"), self.item(), self.item(merchantAccountCode="Outlet")
        self.post(self.signed(batch(*items)))
        assert len(events) == 3

    def test_a_conflict_is_accepted_even_where_conflicts_are_rejected(self, lite):
        lite.ledger("source", self.provider, secret=KEYS[0], on_conflict="reject")
        lite.deliver(self.sample, "source")
        answer = lite.deliver(self.changed_sample(), "source")
        assert (answer.status_code, answer.text) == (200, "[accepted]")
        assert (len(lite.effects()), len(lite.states("--state", "conflict"))) == (1, 1)

    def test_a_failure_beside_a_conflict_is_not_accepted(self, lite):
        lite.ledger("source", self.provider, secret=KEYS[0], on_conflict="reject")
        lite.deliver(self.sample, "source")
        lite.broken = True
        answer = lite.deliver(batch(self.changed_sample(), self.item(pspReference="2")), "source")
        assert (answer.status_code, "[accepted]" in answer.text) == (500, False)

    def test_a_body_an_element_or_a_payload_imports_as_the_live_event(self, events):
        body = self.signed().json
        self.post(json_delivery(body))
        for document in (body, body["notificationItems"][0], events[0].payload):
            (parsed,) = self.provider.parse(
                self.provider.delivery_composer().compose(document, None, None)
            )
            assert (parsed.id, parsed.payload) == (events[0].id, events[0].payload)

    def test_a_given_id_is_a_reference_or_a_whole_id(self, events):
        self.shop.deliver(self.sample, "source", id="P2", type="CAPTURE")
        self.shop.deliver(self.sample, "source", id="Outlet:REFUND:P3:false")
        assert [it.id for it in events] == ["SampleShop:CAPTURE:P2:true", "Outlet:REFUND:P3:false"]

    @pytest.mark.parametrize("secret", ["not-a-key", "ABC"])
    def test_a_key_that_is_not_hex_is_a_configuration_error(self, lite, secret):
        lite.source("source", self.provider, secret=secret)
        with pytest.raises(ConfigurationError, match="hexadecimal") as caught:
            lite.deliver(self.sample, "source")
        assert secret not in str(caught.value)


def comment(text, code="ISSUER_COMMENTS", day=11):
    return {
        "merchantAccountCode": "Shop",
        "eventCode": code,
        "pspReference": "P1",
        "success": "true",
        "eventDate": f"2026-12-{day}T00:00:00Z",
        "additionalData": {"issuerComments.explanation": text},
    }


@pytest.mark.parametrize("code", ["ISSUER_COMMENTS", "INFORMATION_SUPPLIED"])
@pytest.mark.parametrize("is_one_batch", [False, True])
def test_each_copy_with_new_additional_data_is_kept_once(lite, code, is_one_batch):
    lite.ledger("source", Adyen(), secret=KEYS[0])
    items = [comment(text, code) for text in ("first", "second", "third", "second", "first")]
    for body in [batch(*items)] if is_one_batch else items:
        assert lite.deliver(body, "source").text == "[accepted]"
    assert lite.effects() == [f"Shop:{code}:P1:true"]
    kept = lite.cli("export", "--state", "conflict").stdout.splitlines()
    texts = [
        json.loads(it)["payload"]["additionalData"]["issuerComments.explanation"] for it in kept
    ]
    assert sorted(texts) == ["second", "third"]


@pytest.mark.parametrize("redact", [[], ["additionalData"]])
def test_a_retry_with_another_date_and_key_is_a_duplicate(lite, redact):
    lite.ledger("source", Adyen(), secret=list(KEYS), redact=redact)
    for key, day in zip(KEYS, (11, 12, 13), strict=True):
        body = Adyen().sign(json_delivery(batch(comment("first", day=day))), key).body
        assert lite.client.post("/webhooks/source", data=body).text == "[accepted]"
    assert [each["state"] for each in lite.json("list")] == ["done"]


def test_once_the_payload_is_pruned_the_date_tells_a_new_comment_from_a_retry(lite):
    lite.ledger("source", Adyen(), secret=KEYS[0])
    lite.deliver(comment("first"), "source")
    prune_payloads(lite)
    lite.deliver(comment("first"), "source")
    assert not lite.states("--state", "conflict")
    lite.deliver(comment("second", day=20), "source")
    assert (len(lite.effects()), len(lite.states("--state", "conflict"))) == (1, 1)
