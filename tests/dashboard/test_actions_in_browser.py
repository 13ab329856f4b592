"""The buttons in headless Chromium."""

import re
import threading
import time

import pytest
from flask import g
from playwright.sync_api import expect

from webhooks.dashboard import Dashboard

from ..support.servers import at_once
from ..support.shop import fail, stripe_event
from .test_browser import page  # noqa: F401


@pytest.fixture(params=["sqlite", "postgresql"])
def kind(request):
    return request.param


@pytest.fixture
def tab(page):  # noqa: F811
    expect.set_options(timeout=60_000)
    return page


@pytest.fixture
def visit(shop, serve, tab):
    def start():
        dashboard = Dashboard(shop.hooks, authorize=lambda: True)
        shop._app.register_blueprint(dashboard, url_prefix="/admin")
        address = serve(shop)
        return lambda event_id=None: tab.goto(
            f"{address}/admin/" + (f"events/{shop.show(event_id)['key']}" if event_id else "")
        )

    return start


def replay_of(tab, text):
    return tab.locator(".groups li", has_text=text).get_by_role("button", name="Replay")


def notice(tab):
    return tab.locator(".notice[role=status]")


def test_a_group_runs_its_handler_alone_each_event_with_its_own_g(shop, visit, tab):
    source, mailed = shop.source(), []

    @source.on("*")
    def credit(event):
        assert not shop.broken
        shop.write(g.setdefault("account", event.id))

    @source.on("*")
    def mail(event):
        mailed.append(event.id)
        raise OSError("no mail server")

    go = visit()
    fail(shop, *"abcde")
    go()
    replay_of(tab, "AssertionError").click()
    expect(notice(tab)).to_have_text(
        "credit succeeded for 5 events. Of those, 5 cannot finish until another handler succeeds."
    )
    assert shop.effects() == mailed == list("abcde")
    tab.reload()
    expect(notice(tab)).to_have_count(0)


@pytest.mark.parametrize("meanwhile", ["succeeds", "fails another way"])
def test_the_group_that_was_shown_runs(shop, visit, tab, meanwhile):
    odd = {"other"}

    @shop.source().on("*")
    def credit(event):
        if event.id in odd:
            raise KeyError("amount")
        assert not shop.broken
        shop.write(event.id)

    go = visit()
    fail(shop, "other", *"abc")
    go()
    if meanwhile != "succeeds":
        odd.add("c")
    shop.deliver(id="c")
    odd.clear()
    replay_of(tab, "AssertionError").click()
    expect(notice(tab)).to_have_text(
        "credit succeeded for 2 events. 1 event had left the group since the page was shown."
    )
    assert sorted(shop.effects()) == list("abc" if meanwhile == "succeeds" else "ab")


def test_discard_asks_first_and_restore_runs_only_the_rest(shop, visit, tab):
    shop.ledger().on("*", name="mail")(lambda event: shop.write("mail"))
    go = visit()
    fail(shop, "evt_1")
    go("evt_1")
    tab.get_by_role("link", name="Discard…").click()
    expect(tab.get_by_role("heading", level=1)).to_have_text("Discard this event?")
    assert shop.states() == {"evt_1": "failed"}
    tab.get_by_role("button", name="Discard").click()
    expect(notice(tab)).to_have_text("1 event discarded.")
    expect(tab.get_by_role("button", name="Replay")).to_have_count(0)
    tab.get_by_role("button", name="Restore").click()
    expect(notice(tab)).to_have_text("1 event restored. 1 event replayed.")
    assert (shop.effects(), shop.states()) == (["mail", "evt_1"], {"evt_1": "done"})


def press_twice(tab, button):
    """The browser shows the second answer only, as after a double click."""
    button.evaluate(
        """button => fetch(button.form.action, {
            method: "POST", body: new FormData(button.form), redirect: "manual"})"""
    )
    button.click()


def test_a_second_click_is_told_the_truth(shop, visit, tab):
    tab.context.new_cdp_session(tab).send("Page.setBypassCSP", {"enabled": True})
    shop.ledger()
    go = visit()
    fail(shop, "a", "b", "c")
    shop.deliver(stripe_event("c", amount=2))
    go("c")
    tab.get_by_role("link", name="Discard conflict").click()
    press_twice(tab, tab.get_by_role("button", name="Discard"))
    expect(notice(tab)).to_contain_text("It is gone already")
    tab.get_by_role("link", name="Discard…").click()
    press_twice(tab, tab.get_by_role("button", name="Discard"))
    expect(notice(tab)).to_have_text("This event is discarded already.")
    go()
    press_twice(tab, replay_of(tab, "RuntimeError"))
    expect(notice(tab)).to_have_text("2 events had left the group since the page was shown.")
    assert shop.effects() == ["a", "b"]


def test_a_group_raced_by_redeliveries_and_a_worker_adds_up(shop, visit, tab):
    shop.config["WEBHOOKS_RETRY_BASE"] = 0
    ids, pressed = [f"evt_{number:02}" for number in range(40)], threading.Event()

    @shop.source().on("*")
    def credit(event):
        assert not shop.broken
        pressed.set()
        shop.write(event.id)
        time.sleep(0.005)

    def race():
        pressed.wait(60)
        at_once(
            [
                lambda: [shop.deliver(id=each) for each in reversed(ids)],
                lambda: shop.cli("work", "--burst"),
            ]
        )

    go = visit()
    fail(shop, *ids)
    go()
    rivals = threading.Thread(target=race)
    rivals.start()
    replay_of(tab, "AssertionError").click()
    told = notice(tab).inner_text()
    rivals.join()
    assert sum(map(int, re.findall(r"\d+", told))) == len(ids), told
    assert sorted(shop.effects()) == ids
