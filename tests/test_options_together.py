"""Options that each have tests of their own, used at the same time."""

import json
import logging
import threading
import time
from contextlib import suppress

import pytest
from cryptography.fernet import Fernet
from flask import g

from webhooks.model.redaction import PLACEHOLDER

from .support.servers import eventually
from .support.shop import SECRET, stripe_event, stripe_headers
from .support.traces import traces

OLD, NEW = Fernet.generate_key(), Fernet.generate_key()
ADA, BOB = "ada-lovelace", "bob-babbage"
ROTATED = "whsec_rotated"
TIMEOUT = 0.5


def is_duplicate(response):
    return response.status_code == 200 and "Idempotent-Replayed" in response.headers


def succeeds(shop, *command, **options):
    result = shop.cli(*command, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


def recent(event_id="evt_1", **resource):
    return stripe_event(event_id, created=int(time.time()) - 60, **resource)


def backfill(shop):
    return shop.cli("backfill", "--since", "1h", "--force", "--yes")


@pytest.fixture
def greeter(url, make_shop):
    """Makes apps on one database, which keep refusals and answer "asked" with the name in it."""

    def make(*keys, **options):
        shop = make_shop(url, WEBHOOKS_ENCRYPTION_KEYS=keys)

        @shop.ledger(**{"keep_refused": 5, **options}).reply("asked")
        def greet(event):
            shop.write(f"reply {event.id}")
            return {"hello": event.data["name"]}, {"X-Name": event.data["name"]}

        return shop

    return make


def ask(shop, name):
    return shop.deliver(stripe_event(f"asked_{name[0]}", "asked", name=name))


def be_refused(shop, name):
    body = json.dumps(stripe_event(f"refused_{name[0]}", name=name)).encode()
    headers = {**stripe_headers(body, ROTATED), "X-Name": name}
    assert shop.client.post("/webhooks/stripe", data=body, headers=headers).status_code == 401
    shop.cli("status")  # it writes what the process has noted


@pytest.mark.parametrize("first_keys", [(), (OLD,)], ids=["from plain", "from another key"])
def test_rekey_reaches_replies_and_kept_refusals(greeter, url, first_keys):
    first = ask(before := greeter(*first_keys), ADA)
    be_refused(before, ADA)
    plain = {"webhooks_events.content", "webhooks_keys.result", "webhooks_kept_refusals.content"}
    assert traces(url, ADA) == (set() if first_keys else plain)
    succeeds(greeter(NEW, *first_keys), "rekey")
    assert traces(url, ADA) == set()

    after = greeter(NEW, secret=[SECRET, ROTATED])
    assert is_duplicate(again := ask(after, ADA))
    assert (again.data, again.headers["X-Name"]) == (first.data, ADA)
    succeeds(after, "replay", "--refused")
    assert after.effects() == ["reply asked_a", "asked_a", "refused_a"]
    assert traces(url, ADA) == set()


def test_erase_reaches_encrypted_replies_and_kept_refusals(greeter, url):
    for key, name in ((OLD, ADA), (NEW, BOB)):
        ask(greeter(key), name)
        be_refused(greeter(key), name)
    assert greeter(NEW).cli("erase", "--contains", ADA, "--yes").exit_code == 1
    succeeds(greeter(NEW, OLD), "erase", "--contains", ADA, "--yes")

    # Whatever was left under the old key would now be reported as unreadable.
    shop = greeter(NEW, secret=[SECRET, ROTATED])
    succeeds(shop, "rekey")
    assert is_duplicate(erased := ask(shop, ADA))
    assert ADA not in f"{erased.headers}{erased.text}"
    assert ask(shop, BOB).json == {"hello": BOB}
    succeeds(shop, "replay", "--refused")
    assert shop.effects() == ["reply asked_a", "asked_a", "reply asked_b", "asked_b", "refused_b"]
    assert ADA not in succeeds(shop, "export")


def test_a_reply_gets_the_redacted_payload_and_a_conflict_does_not_get_the_reply(greeter, url):
    shop = greeter(keep_refused=0, redact=["name"])
    event = stripe_event(type="asked", name=ADA)
    assert shop.deliver(event).json == shop.deliver(event).json == {"hello": PLACEHOLDER}
    assert "hello" not in shop.deliver(stripe_event(type="asked", name=BOB)).text
    assert len(shop.show()["conflicts"]) == 1
    assert shop.effects() == ["reply evt_1", "evt_1"]
    assert traces(url, ADA) | traces(url, BOB) == set()


@pytest.mark.parametrize("keys", [(), (NEW,)], ids=["plain", "encrypted"])
def test_a_difference_in_a_redacted_field_alone_is_a_conflict_that_shows_neither_value(
    url, make_shop, caplog, keys
):
    caplog.set_level(logging.DEBUG, "webhooks")
    shop = make_shop(url, WEBHOOKS_ENCRYPTION_KEYS=keys)
    shop.ledger(redact=["name"], on_conflict="reject")
    answers = [shop.deliver(stripe_event(name=name)) for name in (ADA, BOB, BOB, ADA)]
    assert [each.status_code for each in answers] == [200, 422, 422, 200]
    assert (shop.effects(), len(shop.show()["conflicts"])) == (["evt_1"], 1)
    commands = ["show", "evt_1"], ["export"], ["export", "--conflicts"]
    shown = "".join(succeeds(shop, *each) for each in commands)
    assert PLACEHOLDER in shown
    for name in (ADA, BOB):
        assert name not in shown + caplog.text + "".join(each.text for each in answers)
        assert traces(url, name) == set()


@pytest.mark.parametrize("keys", [(), (NEW,)], ids=["plain", "encrypted"])
def test_a_redacted_event_is_one_event_whether_backfilled_or_delivered_first(
    url, make_shop, caplog, keys
):
    caplog.set_level(logging.DEBUG, "webhooks")
    shop = make_shop(url, WEBHOOKS_ENCRYPTION_KEYS=keys)
    delivered, missed, failing = (recent(it, name=ADA) for it in ("came", "missed", "fails"))

    @shop.source(redact=["name"], backfill=lambda *window: [delivered, missed, failing]).on("*")
    def credit(event):
        if event.id == "fails":
            raise RuntimeError(f"cannot credit {event.payload}")
        shop.write(f"{event.id} {event.data['name']}")

    shop.deliver(delivered)
    said = backfill(shop).output
    assert is_duplicate(shop.deliver(missed))
    said += backfill(shop).output
    assert shop.effects() == [f"came {PLACEHOLDER}", f"missed {PLACEHOLDER}"]
    assert shop.states() == {"came": "done", "missed": "done", "fails": "failed"}
    assert succeeds(shop, "export", "--conflicts") == ""
    said += succeeds(shop, "export") + succeeds(shop, "show", "fails") + caplog.text
    assert "cannot credit" in said
    assert ADA not in said
    assert traces(url, ADA) == set()


def test_backfill_does_not_bring_back_an_erased_event_that_was_redacted(shop, url):
    event = recent(name=ADA, note=BOB)
    shop.ledger(redact=["name"], backfill=lambda *window: [event])
    shop.deliver(event)
    succeeds(shop, "erase", "--contains", BOB, "--yes")
    assert backfill(shop).exit_code == 0
    assert (shop.effects(), traces(url, ADA), traces(url, BOB)) == (["evt_1"], set(), set())


@pytest.fixture
def released():
    """What a hanging thread waits for."""
    event = threading.Event()
    yield event
    event.set()


# SQLAlchemy warns of the clean-up's write, which is refused.
@pytest.mark.filterwarnings("ignore:Session's state has been changed on a non-active transaction")
@pytest.mark.parametrize("defer", [False, True], ids=["request", "worker"])
@pytest.mark.parametrize("place", ["before", "handler", "after", "clean-up"])
def test_a_hang_anywhere_inside_around_commits_nothing_and_later_handlers_are_wrapped(
    url, make_shop, released, place, defer
):
    shop = make_shop(url, WEBHOOKS_RETRY_BASE=1000, WEBHOOKS_ENCRYPTION_KEYS=[NEW])
    source, cleaned = shop.source(defer=defer), []

    def reach(here, name):
        if (here, name) == (place, "slow"):
            released.wait(40)
        shop.write(f"{here} {name}")
        shop.db.session.flush()

    @shop.hooks.around
    def audit(event, name):
        try:
            g.wrapped = name
            reach("before", name)
            yield
            reach("after", name)
        finally:
            with suppress(Exception):
                reach("clean-up", name)
                shop.db.session.commit()
            cleaned.append(name)

    @source.on("*", name="slow", timeout=TIMEOUT)
    def slow(event):
        reach("handler", g.wrapped)
        if place == "clean-up" and not released.is_set():
            raise RuntimeError("the ledger is broken")

    @source.on("*", name="next")
    def following(event):
        reach("handler", g.wrapped)
        if not defer:  # a request waits for its own thread, and a worker does not
            shop.hooks.after_commit(released.set)

    def all_of(name):
        return [f"{each} {name}" for each in ("before", "handler", "after", "clean-up")]

    assert shop.deliver().status_code == (200 if defer else 500)
    if defer:
        shop.cli("work", "--burst")
        assert cleaned == ["next"]
        released.set()
    eventually(lambda: sorted(cleaned) == ["next", "slow"])
    assert (shop.effects(), shop.states()) == (all_of("next"), {"evt_1": "failed"})
    assert "TimedOut" in succeeds(shop, "show", "evt_1")
    assert traces(url, "TimedOut") <= {"webhooks_failures.error_type"}
    succeeds(shop, "replay")
    assert shop.effects() == all_of("next") + all_of("slow")


@pytest.mark.parametrize("place", ["before", "reply", "after"])
def test_a_reply_that_hangs_inside_around_keeps_nothing_and_frees_the_event(
    url, make_shop, released, place
):
    shop = make_shop(url, WEBHOOKS_HANDLER_TIMEOUT=TIMEOUT)
    hung, cleaned, answers = [], [], []

    def reach(here):
        if here == place and not hung:
            hung.append(here)
            released.wait(40)
        shop.write(here)
        shop.db.session.flush()

    @shop.hooks.around
    def audit(event, name):
        try:
            reach("before")
            yield
            reach("after")
        finally:
            cleaned.append(name)

    @shop.source().reply("paid")
    def answer(event):
        reach("reply")
        return f"after {len(cleaned)} clean-ups"

    first = threading.Thread(target=lambda: answers.append(shop.deliver().status_code))
    first.start()
    eventually(lambda: hung)
    eventually(lambda: shop.deliver().status_code == 200)
    released.set()
    first.join(30)
    assert (answers, len(cleaned)) == ([500], 2)
    assert shop.deliver().text == "after 0 clean-ups"
    assert (shop.effects(), shop.states()) == (["before", "reply", "after"], {"evt_1": "done"})
