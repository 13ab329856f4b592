import base64
from dataclasses import replace
from urllib.parse import urlencode

import braintree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from webhooks.providers import Braintree, Delivery, NotAnEvent
from webhooks.providers.kit.payloads import overlay

from .suite import ProviderSuite

KINDS = [it for name, it in vars(braintree.WebhookNotification.Kind).items() if name[0] != "_"]

names = st.from_regex("[a-z_][a-z0-9_]{0,5}", fullmatch=True)
texts = st.text("a1 <>&\"'\r\n\té🧾]", max_size=8).filter(lambda text: not text.isspace())
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, min_size=1),
    max_leaves=8,
)


def notification(subject):
    return f"<notification><kind>check</kind><subject>{subject}</subject></notification>"


def form(fields):
    return Delivery(urlencode(fields).encode())


class TestBraintree(ProviderSuite):
    name = "braintree"
    provider = Braintree()
    references = {"sample_subscription_1", "sample_sale_1"}
    expected = (
        None,
        "subscription_charged_successfully",
        "2026-12-11T14:40:00+00:00",
        {"price": "42.00", "current_billing_cycle": 3, "trial_duration": None},
    )

    @property
    def gateway(self):
        keys = {"public_key": "unknown", "private_key": self.secrets[0]}
        return braintree.BraintreeGateway(braintree.Configuration("sandbox", "shop", **keys))

    def changed_sample(self):
        return overlay(self.sample, {"subject.subscription.price": "1.00"})

    def tampered(self, delivery):
        changed = dict(self.signed(self.changed_sample()).form)
        return form({**dict(delivery.form), "bt_payload": changed["bt_payload"]})

    def imported(self, document):
        (parsed,) = self.provider.parse(
            self.provider.delivery_composer().compose(document, None, None)
        )
        return parsed

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = dict(self.signed().form)
        parsed = self.gateway.webhook_notification.parse(ours["bt_signature"], ours["bt_payload"])
        assert (parsed.kind, parsed.subscription.id) == (self.expected[1], "sample_subscription_1")
        assert str(parsed.subscription.transactions[0].amount) == "42.00"

    @pytest.mark.filterwarnings("ignore:datetime.datetime.utcnow")
    def test_every_sample_of_the_sdk_is_received_and_imports_under_the_same_id(self, events):
        for kind in KINDS:
            fields = self.gateway.webhook_testing.sample_notification(kind, "id_1")
            assert self.post(form(fields)).status_code == 200, kind
            live, captured = events[-1], {**fields, "bt_payload": fields["bt_payload"].decode()}
            for document in (live.payload, {"notification": live.payload}, captured):
                parsed = self.imported(document)
                assert (parsed.id, parsed.type, parsed.payload) == (live.id, kind, live.payload)

    def test_any_payload_survives_the_trip_through_xml(self):
        @settings(max_examples=60)
        @given(values)
        def check(subject):
            payload = {"kind": "check", "subject": subject}
            assert self.imported(payload).payload == payload

        check()

    @pytest.mark.parametrize("subject", ["\0", "\ud800", {"a b": 1}, {"a><b></b": 1}, {"": 1}])
    def test_what_xml_cannot_hold_is_not_imported(self, subject):
        with pytest.raises(NotAnEvent):
            self.imported({"kind": "check", "subject": subject})

    def test_a_deep_dict_is_not_imported(self):
        subject = []
        for _ in range(900):
            subject = [subject]
        with pytest.raises(NotAnEvent, match="nested"):
            self.imported({"kind": "check", "subject": subject})

    def test_values_follow_their_type_attribute(self, events):
        xml = notification("""<sale>
            <amount type="decimal">10.50</amount> <order-id>007</order-id>
            <count type="integer">-2</count> <odd type="integer">many</odd>
            <paid type="boolean">true</paid> <void type="boolean">0</void>
            <gone type="integer" nil="true"/> <blank/> <none type="array"/>
            <one type="array"> <fee><id>f</id></fee> </one> <tag>a</tag> <tag>b</tag>
            <day type="date">2026-12-11</day> <note>a &amp; <![CDATA[<b>]]> &#233;</note>
        </sale>""")
        self.post(self.signed(xml.encode()))
        assert events[0].data == {
            "amount": "10.50",
            "order_id": "007",
            "count": -2,
            "odd": "many",
            "paid": True,
            "void": False,
            "gone": None,
            "blank": "",
            "none": [],
            "one": [{"id": "f"}],
            "tag": ["a", "b"],
            "day": "2026-12-11",
            "note": "a & <b> é",
        }
        assert events[0].data["paid"] is True

    def test_another_layout_of_the_xml_is_a_duplicate(self, events):
        xml = notification('<check type="boolean">true</check>')
        for each in (xml, '\n<?xml version="1.0"?>' + xml.replace("><", ">\n  <")):
            assert self.post(self.signed(each.encode())).status_code == 200
        assert [event.data for event in events] == [{"check": True}]

    @pytest.mark.parametrize(
        ("xml", "cause"),
        [
            ("<!DOCTYPE notification>" + notification(""), "DTD"),
            ('<!DOCTYPE notification [<!ENTITY a "b">]>' + notification("&a;"), "DTD"),
            ('<!DOCTYPE notification SYSTEM "absent.dtd">' + notification(""), "DTD"),
            (notification("&a;"), "undefined entity"),
            (notification("<a>" * 5000 + "</a>" * 5000), "nested"),
            ("<other><kind>check</kind></other>", "notification"),
            ("<notification/>", "kind"),
        ],
        ids=lambda value: value[:30],
    )
    def test_xml_that_is_refused(self, events, xml, cause):
        answer = self.post(self.signed(xml.encode()))
        assert (answer.status_code, self.shop.states()) == (400, {})
        assert cause in answer.json["detail"]

    def test_a_dtd_in_utf_16_is_refused_too(self, events):
        xml = '<!DOCTYPE notification [<!ENTITY a "b">]>' + notification("&a;")
        assert self.post(self.signed(xml.encode("utf-16"))).status_code == 400

    def test_a_signed_payload_that_is_not_base64(self, events):
        for text in ("A", "é"):
            assert self.post(self.signed(form({"bt_payload": text}).body)).status_code == 400

    def test_missing_and_malformed_fields_are_refused(self, events, caplog):
        good = dict(self.signed().form)
        for name in good:
            self.assert_refused(form({**good, name: ""}))
            assert f"the {name} field is missing" in caplog.messages[-1]
            for value in ("|", "é|é&&", good[name] + "0", good[name][:-2]):
                self.assert_refused(form({**good, name: value}))

    def test_a_second_payload_cannot_ride_on_a_signed_one(self, events):
        good = self.signed()
        other = form({"bt_payload": base64.b64encode(notification("").encode())}).body
        self.assert_refused(replace(good, body=good.body + b"&" + other))
        self.post(replace(good, body=other + b"&" + good.body))
        assert [event.type for event in events] == [self.expected[1]]

    def test_a_given_type_is_the_kind(self, events):
        self.shop.deliver(self.sample, "source", type="subscription_canceled")
        assert events[0].payload == {**self.sample, "kind": "subscription_canceled"}

    def test_the_old_challenge_is_not_answered(self, events):
        answer = self.shop.client.get("/webhooks/source?bt_challenge=" + "a" * 20)
        assert answer.status_code == 405
