import time
from datetime import date
from itertools import permutations
from unittest.mock import patch

import pytest
import responses
from sqlalchemy import select

from saas import payloads
from saas.billing import hooks, send_receipt
from saas.models import Account, Payment, Subscription, db
from webhooks.testing import deliver, make_event


def accept(client, *events):
    for event in events:
        assert deliver(client, "stripe", event, raise_errors=True).status_code == 200


def rows(model):
    return db.session.scalars(select(model)).all()


@pytest.mark.parametrize(
    "order", list(permutations(["evt_checkout", "evt_created", "evt_updated"])), ids="-".join
)
def test_a_sign_up_ends_active_in_any_order(client, events, order):
    accept(client, *(events[each] for each in order))
    (account,), (subscription,) = rows(Account), rows(Subscription)
    assert (account.customer, account.email) == ("cus_1", "customer@example.com")
    assert (subscription.status, subscription.plan) == ("active", "pro")
    assert subscription.period_end == date(2027, 1, 23)


def test_a_late_update_does_not_revive_a_cancelled_subscription(client, events):
    deleted = events["evt_created"] | {"id": "evt_end", "type": "customer.subscription.deleted"}
    deleted["created"] += 60
    deleted["data"]["object"]["status"] = "canceled"
    accept(client, deleted, events["evt_updated"])
    assert [it.status for it in rows(Subscription)] == ["canceled"]


def test_a_one_off_purchase_opens_no_account(client, events):
    events["evt_checkout"]["data"]["object"].update(mode="payment", customer=None)
    accept(client, events["evt_checkout"])
    assert rows(Account) == []


def test_an_invoice_gives_one_payment_and_one_receipt(client, events, outbox):
    paid = events["evt_paid"]
    accept(client, paid, paid, paid | {"id": "evt_paid_again"})
    assert [(it.invoice, it.amount) for it in rows(Payment)] == [("in_1", 2900)]
    (receipt,) = outbox
    assert receipt["To"] == "customer@example.com"
    assert "https://invoice.example.com/in_1" in receipt.get_content()


def test_the_receipt_follows_when_the_mail_server_is_back(client, events, outbox):
    down = patch("smtplib.SMTP", side_effect=ConnectionRefusedError)
    with down, pytest.raises(ConnectionRefusedError):
        deliver(client, "stripe", events["evt_paid"], raise_errors=True)
    assert (len(rows(Payment)), len(outbox)) == (1, 0)
    accept(client, events["evt_paid"])
    assert (len(rows(Payment)), len(outbox)) == (1, 1)


@pytest.mark.parametrize(("amount", "receipts"), [(0, 0), (1, 1)])
def test_a_free_invoice_gets_no_receipt(events, outbox, amount, receipts):
    invoice = payloads.Invoice(**events["evt_paid"]["data"]["object"] | {"amount_paid": amount})
    send_receipt(make_event("invoice.paid", invoice))
    assert len(outbox) == receipts


def test_an_event_of_another_shape_is_set_aside(client, events):
    del events["evt_updated"]["data"]["object"]["items"]["data"][0]["current_period_end"]
    deliver(client, "stripe", events["evt_updated"])
    assert [it.state for it in hooks.events()] == ["dead"]
    assert rows(Subscription) == []


@responses.activate
def test_backfill_recovers_a_payment_that_never_arrived(app, client, events, outbox):
    accept(client, events["evt_checkout"])
    listed = [events[each] | {"created": int(time.time())} for each in ("evt_paid", "evt_checkout")]
    responses.get("https://api.stripe.com/v1/events", json={"data": listed, "has_more": False})
    # --force, because the event is as old as this database's first delivery.
    result = app.test_cli_runner().invoke(args="webhooks backfill --since 1h --force --yes")
    assert result.exit_code == 0, result.output
    assert (len(rows(Payment)), len(outbox)) == (1, 1)


@responses.activate
def test_backfill_without_an_api_key_names_the_setting(app, client, events, monkeypatch):
    accept(client, events["evt_checkout"])
    monkeypatch.delitem(app.config, "STRIPE_API_KEY")
    command = "webhooks backfill --since 1h --force --yes"
    result = app.test_cli_runner().invoke(args=command, catch_exceptions=False)
    assert result.exit_code != 0
    assert "Set FLASK_STRIPE_API_KEY" in result.stderr
    assert "Traceback" not in result.output


def test_the_accounts_command(app, client, events):
    accept(client, *events.values())
    assert app.test_cli_runner().invoke(args="accounts").output.splitlines() == [
        "cus_1 customer@example.com",
        "  pro: active, period ends 2027-01-23",
        "  in_1: paid 2900 eur",
    ]
