"""The dashboard in headless Chromium, at a phone's width."""

import pytest
from playwright.sync_api import expect

from ..support.shop import stripe_event
from .test_browser import page  # noqa: F401
from .test_dashboard import mount, page_of

SCROLLS_SIDEWAYS = """[document.documentElement, ...document.querySelectorAll("pre, .card")]
    .filter(it => it.scrollWidth > it.clientWidth + 1).map(it => it.tagName + it.className)"""


@pytest.fixture
def phone(lite, page):  # noqa: F811
    lite.ledger()
    mount(lite)
    lite.broken = True
    for note in ("a" * 300, "b" * 300):
        event = stripe_event("evt_1")
        event["data"]["object"] |= {"note": note, "customer": "cus_" + "c" * 100}
        lite.deliver(event)
    page.set_viewport_size({"width": 390, "height": 844})
    expect.set_options(timeout=60_000)
    return page


def test_nothing_scrolls_sideways(lite, serve, phone):
    server, event = serve(lite), page_of(lite)
    lists = ["/admin/", "/admin/events?type=" + "x" * 200, "/admin/search?q=cus_" + "c" * 100]
    for path in [*lists, event, f"{event}/confirm-discard", "/admin/sources/stripe"]:
        assert phone.goto(server + path).ok, path
        assert phone.evaluate(SCROLLS_SIDEWAYS) == [], path


def test_the_filters_fold_away_and_a_whole_row_is_a_link(lite, serve, phone):
    phone.goto(f"{serve(lite)}/admin/events")
    expect(phone.get_by_label("State")).to_be_hidden()
    phone.get_by_text("Filters").click()
    phone.get_by_label("State").select_option("failed")
    phone.get_by_role("button", name="Filter").click()
    expect(phone.locator("summary")).to_have_text("Filters state: failed")
    row = phone.locator("tbody tr").bounding_box()
    assert row["y"] < 250
    assert row["height"] >= 44
    phone.mouse.click(row["x"] + row["width"] - 8, row["y"] + row["height"] - 8)
    expect(phone.get_by_role("heading", level=1)).to_have_text("evt_1")


def test_a_wide_screen_shows_the_filters_at_once(lite, serve, phone):
    phone.set_viewport_size({"width": 1200, "height": 800})
    phone.goto(f"{serve(lite)}/admin/events")
    phone.get_by_label("State").select_option("failed")
    expect(phone.get_by_text("Filters")).to_be_hidden()
