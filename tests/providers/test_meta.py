import pytest

from webhooks.errors import ConfigurationError
from webhooks.providers import Meta

from .suite import ProviderSuite, with_value

HANDSHAKE = {"hub.mode": "subscribe", "hub.verify_token": "clé & co", "hub.challenge": "<b>7"}
VALUE = ("entry", 0, "changes", 0, "value")


def whatsapp(**value):
    entry = {"id": "5200", "changes": [{"field": "messages", "value": value}]}
    return {"object": "whatsapp_business_account", "entry": [entry]}


def page(time=1, **lists):
    return {"object": "page", "entry": [{"id": "74", "time": time, **lists}]}


def messenger(**what):
    return {"sender": {"id": "1"}, "recipient": {"id": "74"}, "timestamp": 1797000000000, **what}


class TestMeta(ProviderSuite):
    name = "meta"
    provider = Meta(verify_token=HANDSHAKE["hub.verify_token"])
    signature_headers = ("X-Hub-Signature-256",)
    references = {"wamid.sample1"}
    expected = ("wamid.sample1", "message", "2026-12-11T14:40:00+00:00", {"from": "12025550143"})

    def changed_sample(self):
        return with_value(self.sample, (*VALUE, "messages", 0, "text", "body"), "Cancel it")

    def get(self, query):
        return self.shop.client.get("/webhooks/source", query_string=query)

    def test_the_handshake(self, events):
        answer = self.get(HANDSHAKE)
        assert (answer.status_code, answer.text, answer.mimetype) == (200, "<b>7", "text/plain")
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
        assert self.shop.states() == {}

    @pytest.mark.parametrize(
        "change",
        [
            {"hub.verify_token": "clé"},
            {"hub.verify_token": None},
            {"hub.mode": "unsubscribe"},
            {"hub.challenge": None},
        ],
    )
    def test_a_wrong_handshake_is_refused(self, events, caplog, change):
        answer = self.get({**HANDSHAKE, **change})
        assert answer.status_code == 401
        assert "<b>" not in answer.text
        assert "clé" not in caplog.text

    def test_without_a_verify_token_no_handshake_succeeds(self, lite, caplog):
        self.shop = lite
        lite.source("source", Meta())
        assert self.get({**HANDSHAKE, "hub.verify_token": ""}).status_code == 401
        assert "Meta(verify_token=...)" in caplog.text

    @pytest.mark.parametrize("token", ["", b"bytes", 7])
    def test_an_unusable_verify_token(self, token):
        with pytest.raises(ConfigurationError, match="verify_token"):
            Meta(verify_token=token)

    def test_everything_in_a_whatsapp_change_is_an_event_or_a_defect(self, events):
        body = whatsapp(
            metadata={"phone_number_id": "310"},
            contacts=[{"wa_id": "2"}, {"wa_id": "1"}, {"wa_id": "9"}],
            messages=[{"id": "m1", "from": "1"}, {"from": "1"}, {"id": "m2", "from": "2"}],
            statuses=[{"id": "m0", "status": "read"}],
            errors=[{"code": 130429}],
        )
        assert self.post(self.signed(body)).status_code == 200
        assert [event.id for event in events[:3]] == ["m1", "m2", "m0:read"]
        assert events[1].payload == whatsapp(
            metadata={"phone_number_id": "310"},
            contacts=[{"wa_id": "2"}, {"wa_id": "9"}],
            messages=[{"id": "m2", "from": "2"}],
        )
        assert events[3].type == "whatsapp_business_account.messages"
        assert events[3].data["errors"] == [{"code": 130429}]
        assert len(self.shop.states("--state", "dead")) == 1
        self.assert_payloads_come_back_as_duplicates(events)

    def test_everything_in_a_page_entry_is_an_event(self, events):
        body = page(
            changes=[{"field": "feed", "value": {"post_id": "p1"}}, {"field": "name"}],
            messaging=[
                messenger(message={"mid": "mid.1", "text": "Hello"}),
                messenger(message={"mid": "mid.1", "is_deleted": True}),
                messenger(postback={"payload": "BUY"}),
            ],
            standby=[messenger(message={"mid": "mid.1"})],
            changed_fields=["about"],
        )
        self.post(self.signed(body))
        assert [event.type for event in events] == [
            *("page.feed", "page.name", "page.message", "page.message", "page.postback"),
            *("page.standby.message", "page"),
        ]
        assert (events[0].data, events[2].id) == ({"post_id": "p1"}, "mid.1")
        assert events[2].occurred_at.isoformat() == "2026-12-11T14:40:00+00:00"
        assert events[4].data == messenger(postback={"payload": "BUY"})
        assert events[6].data["changed_fields"] == ["about"]
        self.assert_payloads_come_back_as_duplicates(events)

    def assert_payloads_come_back_as_duplicates(self, events):
        for event in events.copy():
            assert self.post(self.signed(event.payload)).headers["Idempotent-Replayed"] == "true"

    def test_a_regrouped_retry_at_a_later_time_runs_only_what_is_new(self, events):
        changes = [{"field": "feed", "value": {"post_id": n}} for n in range(3)]
        self.post(self.signed(page(changes=[changes[0], None, changes[1]])))
        self.post(self.signed(page(time=2, changes=[changes[2], changes[0], None])))
        assert [event.data["post_id"] for event in events] == [0, 1, 2]
        assert len(self.shop.states()) == 4

    def test_the_same_change_to_another_page_is_another_event(self, events):
        body = page(changes=[{"field": "name", "value": "Shop"}])
        self.post(self.signed(body))
        self.post(self.signed(with_value(body, ("entry", 0, "id"), "75")))
        assert len(events) == 2

    def test_splitting_cannot_multiply_a_body_without_end(self, events):
        body = whatsapp(metadata="x" * 100_000, messages=[{"id": n} for n in range(1000)])
        assert (self.post(self.signed(body)).status_code, events) == (400, [])

    def test_a_renamed_contact_is_no_conflict(self, events):
        self.post(self.signed())
        renamed = with_value(self.sample, (*VALUE, "contacts", 0, "profile", "name"), "Buyer")
        assert self.post(self.signed(renamed)).headers["Idempotent-Replayed"] == "true"

    def test_a_given_id_and_type(self, events):
        self.shop.deliver(self.sample, "source", id="m1")
        self.shop.deliver(whatsapp(statuses=[{"status": "sent"}]), "source", id="m2")
        self.shop.deliver(page(messaging=[messenger(message={"mid": "x"})]), "source", id="m3")
        self.shop.deliver(page(changes=[{"value": {}}]), "source", type="instagram.comments")
        assert [event.id for event in events[:3]] == ["m1", "m2:sent", "m3"]
        assert events[3].type == "instagram.comments"
