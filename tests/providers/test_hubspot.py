import base64
import json

from hubspot.utils.signature import Signature

from webhooks.providers import HubSpot
from webhooks.providers.kit.payloads import without

from .signed_urls import SignsTheUrl
from .suite import URL, ProviderSuite

SIGNATURE, STAMP = "X-HubSpot-Signature-v3", "X-HubSpot-Request-Timestamp"
ID_FIELDS = ("portalId", "subscriptionId", "eventId", "objectId", "occurredAt")


class TestHubSpot(SignsTheUrl, ProviderSuite):
    name = "hubspot"
    provider = HubSpot()
    signature_headers = (SIGNATURE, STAMP)
    references = {"1001"}
    expected = (
        "5200:310:9001:1001:1797000000000",
        "deal.propertyChange",
        "2026-12-11T14:40:00+00:00",
        {"propertyValue": "4200"},
    )

    def event(self, **changes):
        return {**self.sample[0], **changes}

    def changed_sample(self):
        return [self.event(propertyValue="1")]

    def events_of(self, case):
        return [
            (":".join(str(each[name]) for name in ID_FIELDS), each["subscriptionType"])
            for each in json.loads(base64.b64decode(case["body_base64"]))
        ]

    def test_published(self, lite):
        self.check_published(lite)

    def test_the_sdk_accepts_what_we_sign(self, events):
        ours = self.signed()
        signature, stamp, body = ours.headers[SIGNATURE], ours.headers[STAMP], ours.body.decode()
        assert Signature.is_valid(signature, self.secrets[0], body, URL, "POST", "v3", stamp)

    def test_only_some_escapes_may_be_undone_before_signing(self, events):
        ours = self.signed_for(f"{URL}?to=a%40b%20c")
        body, stamp = ours.body.decode(), ours.headers[STAMP]
        for query, status in (("a@b%20c", 200), ("a%40b%20c", 200), ("a@b c", 401)):
            url = f"{URL}?to={query}"
            theirs = Signature.get_signature(self.secrets[0], body, "v3", url, "POST", stamp)
            assert self.post(ours.with_headers({SIGNATURE: theirs})).status_code == status

    def test_a_batch_with_a_bad_element_and_a_regrouped_retry(self, events):
        batch = [self.event(eventId=1), {"portalId": 5200}, self.event(eventId=2)]
        retry = [self.event(eventId=3), self.event(eventId=1, attemptNumber=1)]
        assert [self.post(self.signed(each)).status_code for each in (batch, retry)] == [200, 200]
        assert [event.data["eventId"] for event in events] == [1, 2, 3]
        assert len(self.shop.states("--state", "dead")) == 1
        assert self.shop.states("--state", "conflict") == {}

    def test_each_part_of_the_id_tells_events_apart(self, events):
        self.post(self.signed([self.event(), *(self.event(**{name: 7}) for name in ID_FIELDS)]))
        assert len(events) == 6

    def test_events_with_no_object_id_are_told_apart_by_content(self, events):
        for ends, attempt in (((1, 2), 0), ((2, 1), 0), ((1, 2), 1)):
            event = self.event(fromObjectId=ends[0], toObjectId=ends[1], attemptNumber=attempt)
            self.post(self.signed(without(event, "objectId")))
        assert len(events) == len(self.shop.states()) == 2

    def test_a_given_id_and_type(self, events):
        self.shop.deliver(self.event(), "source", id="7", type="deal.creation")
        assert (events[0].id, events[0].type) == ("5200:310:7:1001:1797000000000", "deal.creation")
