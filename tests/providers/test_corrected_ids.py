"""Which IDs differ from those of the previous release, and what becomes of the events it stored."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest

from webhooks import providers
from webhooks.providers import ParsedEvent
from webhooks.providers.kit.payloads import payload_digest

from .suite import with_value

RELEASED = json.loads(Path(__file__).with_name("released_ids.json").read_text())
KEPT, CORRECTED = RELEASED["kept"], RELEASED["corrected"]
RECURRING = [name for name in CORRECTED if name not in ("group status", "retry")]
STATUSES = ("entry", 0, "changes", 0, "value", "statuses")


class Receiver:
    def __init__(self, shop, case, **options):
        self.shop, self.case, self.body, self.events = shop, case, case["body"], []
        self.provider = getattr(providers, case["provider"])()
        shop.source("source", self.provider, **options).on("*")(self.run)
        self.broken = False

    def run(self, event):
        assert not self.broken
        self.events.append(event)

    def deliver(self, *bodies):
        for body in bodies:
            assert self.shop.deliver(body, "source").status_code in (200, 204)

    def deliver_to_the_previous_release(self):
        case = self.case
        event = ParsedEvent(case["id"], case["type"], case["payload"])
        content = case["payload"]
        if case["provider"] == "Meta":
            content = self.provider.content(content)
        with (
            patch.object(self.provider, "parse", return_value=[event]),
            patch.object(self.provider, "content", return_value=content),
            patch.object(self.provider, "former_event_ids", return_value=[]),
        ):
            self.shop.deliver(self.body, "source")
        assert payload_digest([case["type"], content]) == case["digest"]

    def replay(self, text):
        result = self.shop.cli("replay", "--file", "-", "--source", "source", input=text)
        assert result.exit_code == 0, result.output

    def assert_ran(self, times):
        assert len(self.events) == times
        assert [each["state"] for each in self.shop.json("list")] == ["done"] * times


def a_week_later(body):
    return with_value(body, ("entry", 0, "time"), body["entry"][0]["time"] + 7 * 86400)


def read_by(*participants, field="recipient_participant_id"):
    statuses = [{"id": "wamid.1", "status": "read", field: each} for each in participants]
    return with_value(CORRECTED["group status"]["body"], STATUSES, statuses)


@pytest.mark.parametrize("name", KEPT)
def test_an_id_that_was_right_is_as_released(name):
    case = KEPT[name]
    provider = getattr(providers, case["provider"])()
    (event,) = provider.parse(provider.delivery_composer().compose(case["body"], None, None))
    assert (event.id, event.type, event.payload) == (case["id"], case["type"], case["payload"])
    assert payload_digest([event.type, provider.content(event.payload)]) == case["digest"]


@pytest.mark.parametrize(
    "field",
    ["recipient_participant_id", "participant_recipient_id", "recipient_participant_user_id"],
)
def test_each_participant_of_a_group_has_a_status(lite, field):
    app = Receiver(lite, CORRECTED["group status"])
    app.deliver(read_by("1", "2", "3", field=field), read_by("2", field=field))
    assert [event.id for event in app.events] == [f"wamid.1:read:{n}" for n in "123"]
    app.assert_ran(3)


@pytest.mark.parametrize("name", RECURRING)
def test_a_change_that_recurs_runs_each_time(lite, name):
    app = Receiver(lite, CORRECTED[name])
    app.deliver(app.body, app.body, a_week_later(app.body), a_week_later(app.body))
    assert [event.payload for event in app.events] == [app.body, a_week_later(app.body)]
    assert {event.type for event in app.events} == {app.case["type"]}
    app.assert_ran(2)


@pytest.mark.parametrize("counts", ["012", "10", "21"])
def test_twilios_retries_have_the_id_of_the_first_attempt(lite, counts):
    app = Receiver(lite, KEPT["first attempt"])
    app.deliver(*({**app.body, "RetryCount": count} for count in counts))
    assert (app.events[0].id, app.events[0].data["RetryCount"]) == (app.case["id"], counts[0])
    app.assert_ran(1)


@pytest.mark.parametrize("name", CORRECTED)
def test_a_body_a_payload_and_an_export_are_the_same_event(lite, name):
    app = Receiver(lite, CORRECTED[name])
    app.deliver(app.body)
    app.deliver(app.events[0].payload)
    for text in (json.dumps(app.body), lite.cli("export").stdout):
        app.replay(text)
    app.assert_ran(1)


@pytest.mark.parametrize("tenant", [None, lambda event: "acme"])
@pytest.mark.parametrize("name", CORRECTED)
def test_what_the_previous_release_stored_is_a_duplicate(lite, name, tenant):
    app = Receiver(lite, CORRECTED[name], tenant=tenant)
    app.deliver_to_the_previous_release()
    app.deliver(app.body)
    for text in (json.dumps(app.case["payload"]), lite.cli("export").stdout):
        app.replay(text)
    app.assert_ran(1)


@pytest.mark.parametrize("name", CORRECTED)
def test_a_redelivery_finishes_what_the_previous_release_began(lite, name):
    app = Receiver(lite, CORRECTED[name])
    app.broken = True
    app.deliver_to_the_previous_release()
    app.broken = False
    app.deliver(app.body)
    assert (app.events[0].id, app.events[0].attempt) == (app.case["id"], 2)
    app.assert_ran(1)


@pytest.mark.parametrize("name", RECURRING)
def test_a_change_that_the_previous_release_stored_can_recur(lite, name):
    app = Receiver(lite, CORRECTED[name])
    app.deliver_to_the_previous_release()
    app.deliver(a_week_later(app.body), app.body)
    app.assert_ran(2)


def test_of_two_changes_that_the_previous_release_merged_the_second_runs(lite):
    app = Receiver(lite, CORRECTED["payment"])
    later = a_week_later(app.body)
    app.body = {**app.body, "entry": app.body["entry"] + later["entry"]}
    app.deliver_to_the_previous_release()
    app.deliver(app.body, app.body)
    assert app.events[1].payload == later
    app.assert_ran(2)


def test_the_participants_that_the_previous_release_left_out_run(lite):
    app = Receiver(lite, CORRECTED["group status"])
    app.deliver_to_the_previous_release()
    app.deliver(read_by("2", "1", "3"), read_by("1", "2", "3"))
    assert [event.id for event in app.events[1:]] == ["wamid.1:read:2", "wamid.1:read:3"]
    app.assert_ran(3)


def test_a_later_retry_finds_the_one_that_the_previous_release_stored(lite):
    app = Receiver(lite, CORRECTED["retry"])
    app.deliver_to_the_previous_release()
    app.deliver({**app.body, "RetryCount": "3"})
    app.assert_ran(1)


@pytest.mark.parametrize("name", CORRECTED)
def test_redaction_does_not_hide_an_event_under_its_former_id(lite, name):
    app = Receiver(lite, CORRECTED[name], redact=["id", "Body"])
    app.deliver_to_the_previous_release()
    app.deliver(app.body)
    for text in (json.dumps(app.case["payload"]), lite.cli("export").stdout):
        app.replay(text)
    assert "redacted by" in app.events[0].payload_json
    app.assert_ran(1)
