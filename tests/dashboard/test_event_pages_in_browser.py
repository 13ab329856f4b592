"""Conflicts and the search in headless Chromium."""

import pytest
from playwright.sync_api import expect

from ..support.shop import days_ago, stripe_event
from .test_browser import page  # noqa: F401
from .test_dashboard import mount, page_of
from .test_event_pages import invoice


@pytest.fixture(params=["sqlite", "postgresql"])
def kind(request):
    return request.param


@pytest.fixture
def tab(page):  # noqa: F811
    expect.set_options(timeout=60_000)
    return page


def search(tab, text):
    tab.get_by_role("searchbox").fill(text)
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("heading", level=1)).to_contain_text(text.strip())


def test_a_conflict_shows_every_field_that_differs_and_which_version_ran(shop, serve, tab):
    shop.ledger()
    mount(shop)
    for email, total in (("a@example.com", 100), ("b@example.com", 999)):
        event = invoice(email, total)
        event["data"]["object"]["memo"] = f"{'x' * 5000}<b>pay {total}</b>{'y' * 5000}"
        shop.deliver(event)
    tab.goto(serve(shop) + page_of(shop))
    table = tab.get_by_role("table", name="Differences")
    expect(table.get_by_role("columnheader")).to_have_text(
        ["Field", "First version, which ran", "This conflict, which has not run"]
    )
    expect(table.get_by_role("rowheader")).to_have_text(
        ["data.object.customer_email", "data.object.total", "data.object.memo, at character 5,008"]
    )
    expect(table.get_by_role("cell")).to_contain_text(
        ["a@example.com", "b@example.com", "100", "999", "<b>pay 100</b>", "<b>pay 999</b>"]
    )


def test_one_box_finds_a_payments_timeline_or_an_event_or_says_why_not(shop, serve, tab):
    shop.ledger()
    mount(shop)

    def deliver(event_id, event_type, payment):
        shop.deliver({**stripe_event(event_id, event_type), "data": {"object": {"id": payment}}})

    with days_ago(400):
        deliver("evt_old", "paid", "pi_old")
    shop.cli("prune")
    deliver("evt_1", "paid", "pi_1")
    deliver("evt_2", "paid", "pi_2")
    shop.broken = True
    deliver("evt_3", "refunded", "pi_1")
    tab.goto(f"{serve(shop)}/admin/")
    search(tab, " pi_1 ")
    steps = tab.locator(".timeline > li")
    expect(steps.get_by_role("link")).to_have_text(["evt_1", "evt_3"])
    expect(steps).to_contain_text(["credit succeeded", "RuntimeError: the ledger is broken"])
    search(tab, "evt_2")
    tab.get_by_role("link", name="pi_2").click()
    expect(steps.get_by_role("link")).to_have_text(["evt_2"])
    for absent in ("pi_unknown", "pi_old", "evt_old"):
        search(tab, absent)
        expect(tab.get_by_role("main")).to_contain_text("Pruning drops a finished event's ID")
