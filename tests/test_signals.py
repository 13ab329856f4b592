"""Signals, and the fields of log records."""

import logging
from contextlib import ExitStack

import pytest

from webhooks import GiveUp, signals

from .support.shop import stripe_event


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def to(shop, receiver):
            for name in signals.__all__:
                named = lambda app, name=name, **details: receiver(name, **details)  # noqa: E731
                stack.enter_context(getattr(signals, name).connected_to(named, shop.app))

        yield to


def test_each_signal_follows_its_commit(shop, listen):
    heard = []

    @shop.source().on("paid")
    def credit(event):
        shop.write(event.id)
        if event.id == "hopeless":
            raise GiveUp("no")
        assert event.attempt > 1

    def receiver(name, event=None, errors=(), status=None, **extra):
        heard.append((name, event.id if event else status, list(errors), shop.effects()))

    listen(shop, receiver)
    for event in [stripe_event()] * 3 + [stripe_event(other=1), stripe_event("hopeless")]:
        shop.deliver(event)
    shop.client.post("/webhooks/stripe")
    assert heard == [
        ("event_received", "evt_1", [], []),
        ("event_failed", "evt_1", ["credit"], []),
        ("event_done", "evt_1", [], ["evt_1"]),
        ("duplicate_received", "evt_1", [], ["evt_1"]),
        ("conflict_received", "evt_1", [], ["evt_1"]),
        ("event_received", "hopeless", [], ["evt_1"]),
        ("event_dead", "hopeless", ["credit"], ["evt_1"]),
        ("delivery_refused", 401, [], ["evt_1"]),
    ]


def test_a_receiver_that_raises_changes_nothing(lite, listen, caplog):
    heard = []
    lite.ledger()
    listen(lite, lambda name, **details: 1 / 0)
    listen(lite, lambda name, **details: heard.append(name))
    assert [lite.deliver().status_code for _ in range(2)] == [200, 200]
    assert heard == ["event_received", "event_done", "duplicate_received"]
    assert (lite.effects(), caplog.text.count("ZeroDivisionError")) == (["evt_1"], 3)


def test_log_records_carry_fields(lite, caplog):
    caplog.set_level(logging.INFO, "webhooks")
    lite.ledger()
    lite.deliver()
    lite.deliver()
    lite.client.post("/webhooks/stripe")
    assert [(it.source, it.event_id, it.outcome) for it in caplog.records] == [
        ("stripe", "evt_1", "done"),
        ("stripe", "evt_1", "duplicate"),
        ("stripe", None, "refused"),
    ]
