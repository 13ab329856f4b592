import json
from dataclasses import replace
from urllib.parse import urlencode

import pytest
from twilio.request_validator import RequestValidator

from webhooks.providers import Delivery, Twilio

from .signed_urls import SignsTheUrl
from .suite import URL, ProviderSuite

SETTINGS = "X-Twilio-Webhooks-Signature-Settings"
CALL = {"CallSid": "CA1", "CallStatus": "completed"}


def streamed(id):
    time = "2026-12-11T14:40:00Z"
    return {"specversion": "1.0", "id": id, "type": "sent", "time": time, "data": {"n": 1}}


class TestTwilio(SignsTheUrl, ProviderSuite):
    name = "twilio"
    provider = Twilio()
    signature_headers = ("X-Twilio-Signature",)
    references = {"SM_sample_1"}
    expected = ("SM_sample_1:received", "received", None, {"NumMedia": "0", "FromCity": ""})
    ok = 204

    def test_published(self, lite):
        self.check_published(lite)

    def test_the_sdk_accepts_what_we_sign(self, events):
        sdk, form, stream = RequestValidator(self.secrets[0]), self.signed(), self.signed([])
        assert sdk.validate(form.url, self.sample, form.headers["X-Twilio-Signature"])
        assert "?bodySHA256=" in stream.url
        assert sdk.validate(stream.url, stream.body.decode(), stream.headers["X-Twilio-Signature"])

    @pytest.mark.parametrize(
        ("given", "signed", "status"),
        [
            ("https://shop.example", "https://shop.example:443", 204),
            ("http://shop.example", "http://shop.example:80", 204),
            ("https://shop.example:8443", "https://shop.example", 204),
            ("https://[::1]:8443", "https://[::1]", 204),
            ("https://shop.example", "https://shop.example:8443", 401),
            ("https://shop.example", "http://shop.example", 401),
        ],
    )
    def test_with_and_without_the_port(self, lite, given, signed, status):
        self.shop = lite
        lite.source("source", self.provider, secret=self.secrets[0], url=f"{given}/in")
        signature = RequestValidator(self.secrets[0]).compute_signature(f"{signed}/in", CALL)
        delivery = Delivery(urlencode(CALL).encode(), {"X-Twilio-Signature": signature})
        assert self.post(delivery).status_code == status

    def test_json_without_its_hash_is_refused(self, events, caplog):
        signature = RequestValidator(self.secrets[0]).compute_signature(URL, {})
        for content_type in ("application/json", "application/x-www-form-urlencoded"):
            headers = {"X-Twilio-Signature": signature, "Content-Type": content_type}
            self.assert_refused(Delivery(json.dumps([streamed("EZ1")]).encode(), headers))
            assert "no bodySHA256" in caplog.messages[-1]

    def test_the_hash_binds_the_body(self, events):
        good = self.signed_for(f"{URL}?shop=1", [streamed("EZ1")])
        self.assert_refused(self.tampered(good))
        self.assert_refused(replace(good, body=urlencode(CALL).encode()))
        assert self.post(good).status_code == 204

    def test_a_shared_key_names_its_algorithm(self, events):
        ours = self.signed_for(URL, headers={SETTINGS: "key=k1,algorithm=HMAC_SHA256"})
        sdk, signature = RequestValidator(self.secrets[0]), ours.headers["X-Twilio-Signature"]
        assert sdk.validate(URL, self.sample, signature, "HMAC_SHA256")
        self.assert_refused(ours.with_headers({SETTINGS: "key=k1,algorithm=HMAC_MD5"}))
        assert self.post(ours).status_code == 204

    def test_success_is_empty_and_not_json(self, events):
        answer = self.post(self.signed())
        assert (answer.status_code, answer.data, answer.mimetype) == (204, b"", "text/xml")

    def test_each_step_of_a_call_is_an_event(self, events):
        for fields in (
            {**CALL, "SequenceNumber": "0"},
            {**CALL, "SequenceNumber": "1", "RecordingSid": "RE1"},
            {**CALL, "RecordingSid": "RE1", "RecordingStatus": "completed"},
            {**CALL, "TranscriptionSid": "TR1", "TranscriptionStatus": "failed"},
        ):
            self.post(self.signed(fields))
        assert [(event.id, event.type) for event in events] == [
            ("CA1:completed:0", "completed"),
            ("CA1:completed:1", "completed"),
            ("RE1:completed", "recording.completed"),
            ("TR1:failed", "transcription.failed"),
        ]

    def test_a_callback_with_no_status_is_known_by_its_fields(self, events):
        for call in ("CA1", "CA2", "CA1"):
            self.post(self.signed({"CallSid": call, "StatusCallbackEvent": "participant-join"}))
        assert [event.type for event in events] == ["participant-join"] * 2

    def test_a_repeated_field_is_a_list_in_the_signed_order(self, events):
        self.post(self.signed({**CALL, "Tag": ["b", "a", "b"]}))
        assert events[0].payload == {**CALL, "Tag": ["a", "b"]}

    def test_a_fallback_request_is_a_duplicate_and_another_error_code_is_not(self, events):
        self.post(self.signed())
        fallback = self.post(self.signed({**self.sample, "ErrorCode": "11200", "ErrorUrl": URL}))
        assert fallback.headers["Idempotent-Replayed"] == "true"
        self.post(self.signed({**self.sample, "ErrorCode": "30003"}))
        assert len(self.shop.states("--state", "conflict")) == 1

    def test_a_stream_with_a_bad_element_and_a_regrouped_redelivery(self, events):
        assert self.post(self.signed([streamed("EZ1"), 7, streamed("EZ2")])).status_code == 204
        assert self.post(self.signed([streamed("EZ3"), events[0].payload])).status_code == 204
        assert [event.id for event in events] == ["EZ1", "EZ2", "EZ3"]
        assert (events[0].data, events[0].occurred_at.year) == ({"n": 1}, 2026)
        assert len(self.shop.states("--state", "dead")) == 1
        assert self.shop.states("--state", "conflict") == {}

    def test_a_given_id_and_type(self, events):
        for payload in ({}, {"CallSid": "CA1"}, self.sample, streamed("EZ1")):
            self.shop.deliver(payload, "source", id=f"X{len(events)}", type="busy")
        assert [event.id for event in events] == ["X0:busy", "X1:busy", "X2:busy", "X3"]
        assert events[1].payload == {"CallSid": "X1", "CallStatus": "busy"}
