"""A reply answers its sender in the request, once for each event."""

import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta

import pytest
import sqlalchemy as sa
from cryptography.fernet import Fernet
from flask import abort, make_response

from webhooks import ConfigurationError, Retry, signals
from webhooks.providers import Answer, GitHub, ParsedEvent, Provider
from webhooks.testing import reset

from ..support.shop import days_ago, stripe_event, stripe_headers

USUAL = {"received": ["evt_1"]}


def replying(shop, handler=True, **options):
    """The reply leaves "reply" as its effect, and the handler "handler", unless ``broken``."""
    source, shop.broken = shop.source(**options), None

    def work(who):
        shop.write(who)
        shop.db.session.commit()
        if shop.broken == who:
            raise RuntimeError(f"the {who} is broken")

    @source.reply("paid")
    def answer(event):
        work("reply")
        return {"text": "for zoë@example.com", "n": uuid.uuid4().hex}, 201, {"X-Extra": "yes"}

    if handler:
        source.on("*", name="credit")(lambda event: work("handler"))
    return source


def stored_replies(shop):
    with shop.outside.connect() as connection:
        query = sa.text("SELECT result FROM webhooks_keys WHERE kind = 'reply'")
        return list(map(bytes, connection.scalars(query)))


def test_it_runs_before_the_handlers_and_a_duplicate_gets_the_same_response(shop):
    replying(shop)
    first, second = shop.deliver(), shop.deliver()
    assert (first.status_code, first.json["text"]) == (201, "for zoë@example.com")
    assert (second.status_code, second.data, second.headers["X-Extra"]) == (201, first.data, "yes")
    assert [it.headers.get("Idempotent-Replayed") for it in (first, second)] == [None, "true"]
    assert (shop.effects(), shop.states()) == (["reply", "handler"], {"evt_1": "done"})


def test_an_event_with_a_reply_and_no_handler_is_done(lite):
    replying(lite, handler=False)
    done = []
    with signals.event_done.connected_to(lambda app, event, **_: done.append(event.id), lite.app):
        assert lite.deliver().data == lite.deliver().data
    assert (lite.effects(), lite.states(), done) == (["reply"], {"evt_1": "done"}, ["evt_1"])


def test_other_types_get_the_usual_answer(lite):
    replying(lite)
    assert (lite.deliver(type="refunded").json, lite.effects()) == (USUAL, ["handler"])


def test_a_deferred_source_replies_in_the_request(shop):
    replying(shop, defer=True)
    first = shop.deliver()
    assert (first.status_code, shop.deliver().data, shop.effects()) == (201, first.data, ["reply"])
    shop.cli("work", "--burst")
    assert (shop.deliver().data, shop.effects()) == (first.data, ["reply", "handler"])


@pytest.mark.parametrize("defer", [False, True])
def test_one_that_raises_leaves_nothing_and_a_retry_runs_it(shop, defer, caplog):
    replying(shop, defer=defer)
    shop.broken = "reply"
    failed = shop.deliver()
    assert (failed.status_code, "broken" in failed.text) == (500, False)
    (logged,) = [it for it in caplog.records if it.levelname == "ERROR"]
    assert "'evt_1'" in logged.getMessage()
    assert str(logged.exc_info[1]) == "the reply is broken"
    shop.cli("work", "--burst")
    assert (shop.effects(), shop.states(), stored_replies(shop)) == ([], {}, [])
    shop.broken = None
    assert shop.deliver().status_code == 201
    shop.cli("work", "--burst")
    assert shop.effects() == ["reply", "handler"]


def test_raise_errors_raises_its_exception(lite):
    replying(lite)
    lite.broken = "reply"
    with pytest.raises(RuntimeError, match="the reply is broken"):
        lite.deliver(raise_errors=True)


def test_it_is_sent_though_a_handler_fails_and_nothing_else_runs_it_again(shop):
    with days_ago(1):
        replying(shop)
        shop.broken = "handler"
        first = shop.deliver()
        assert (first.status_code, shop.deliver().data) == (201, first.data)
        assert (shop.effects(), shop.states()) == (["reply"], {"evt_1": "failed"})
    shop.broken = None
    shop.cli("work", "--burst")
    shop.cli("replay", "evt_1", "--force", "--yes")
    assert (shop.effects(), shop.deliver().data) == (["reply", "handler", "handler"], first.data)


def test_it_is_sent_though_the_task_queue_is_down(lite):
    replying(lite, defer=lambda key: 1 / 0)
    assert (lite.deliver().status_code, lite.states()) == (201, {"evt_1": "pending"})


def test_it_is_sent_though_a_handler_loses_the_database(shop):
    source = replying(shop, handler=False)

    @source.on("paid")
    def lose(event):
        shop.db.session.connection().invalidate()
        shop.db.session.execute(sa.text("SELECT 1"))

    assert (shop.deliver().status_code, shop.effects()) == (201, ["reply"])


def test_while_it_runs_a_copy_gets_409_and_there_is_nothing_for_a_worker(shop):
    source, running, go = shop.source(defer=True), threading.Event(), threading.Event()

    @source.reply("paid")
    def answer(event):
        running.set()
        assert go.wait(30)
        return "hello"

    assert shop.states() == {}
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(shop.deliver)
        try:
            assert running.wait(30)
            assert (shop.deliver().status_code, shop.states()) == (409, {})
        finally:
            go.set()
    assert (first.result().text, shop.deliver().text) == ("hello", "hello")


def test_it_has_a_handlers_transaction(shop):
    source, seen = shop.source(), []

    @source.reply("paid")
    def answer(event):
        shop.write("undone")
        shop.db.session.flush()
        shop.db.session.rollback()
        shop.write(f"attempt {event.attempt}")
        shop.hooks.after_commit(lambda: seen.append(shop.effects()))
        assert shop.hooks.session.get_bind() is shop.db.session.get_bind()
        return ""

    assert (shop.deliver().status_code, seen) == (200, [["attempt 1"]])
    assert (shop.deliver().data, shop.states(), len(seen)) == (b"", {"evt_1": "done"}, 1)


def test_around_wraps_it_inside_its_transaction(shop):
    replying(shop)

    @shop.hooks.around
    def mark(event, name):
        shop.write(f"before {name}")
        yield

    shop.broken = "reply"
    assert (shop.deliver().status_code, shop.effects()) == (500, [])
    shop.broken = None
    assert shop.deliver().status_code == 201
    assert shop.effects() == ["before answer", "reply", "before credit", "handler"]


def test_a_replay_of_an_event_with_no_handler_keeps_its_response(lite):
    replying(lite, handler=False)
    first = lite.deliver()
    assert lite.cli("replay", "evt_1", "--force", "--yes").exit_code == 0
    assert (lite.deliver().data, lite.effects()) == (first.data, ["reply"])


def test_other_types_cost_no_more_statements_than_on_a_source_without_one(shop):
    shop.source("plain").on("*", name="credit")(lambda event: shop.write("handler"))
    asked = shop.source("asked")
    asked.on("*", name="credit")(lambda event: shop.write("handler"))
    asked.reply("other")(lambda event: "")
    with shop.app.app_context():
        engine = shop.db.engine
    statements, costs = [], []
    sa.event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    for name in ("plain", "asked"):
        shop.deliver(source=name, id="first")
        statements.clear()
        shop.deliver(source=name), shop.deliver(source=name)
        costs.append(len(statements))
        assert [it for it in statements if "webhooks_keys" in it] == []
    assert costs[0] == costs[1] > 0


def test_a_timeout_rolls_it_back_and_frees_the_event(url, make_shop):
    shop, retries = make_shop(url, WEBHOOKS_HANDLER_TIMEOUT=1), []

    @shop.source().reply("paid")
    def answer(event):
        shop.write(name := threading.current_thread().name)
        shop.db.session.commit()
        deadline = time.monotonic() + 30
        while name == "MainThread" and 200 not in retries and time.monotonic() < deadline:
            with ThreadPoolExecutor(1, "retry") as pool:
                retries.append(pool.submit(shop.deliver).result().status_code)
            time.sleep(0.1)
        return name

    assert shop.deliver().status_code == 500
    assert (shop.deliver().text, shop.effects()) == ("retry_0", ["retry_0"])


def test_cookies_go_only_to_the_first_sender(lite):
    @lite.source().reply("paid")
    def answer(event):
        response = make_response(iter(["a ", "stream"]))
        response.set_cookie("one", "1")
        response.set_cookie("two", "2")
        return response

    answers = lite.deliver(), lite.deliver()
    assert [len(it.headers.getlist("Set-Cookie")) for it in answers] == [2, 0]
    assert [it.text for it in answers] == ["a stream"] * 2


def not_yet():
    raise Retry(after=7)


@pytest.mark.parametrize(
    ("result", "status", "kept"),
    [
        (lambda: None, 500, False),
        (lambda: "x" * 6_000_000, 500, False),
        (lambda: ("later", 502), 502, False),
        (lambda: ("slow down", 429), 429, False),
        (not_yet, 503, False),
        (lambda: abort(404), 500, False),
        (lambda: ("no such plan", 404), 404, True),
    ],
)
def test_only_a_final_response_is_committed(lite, result, status, kept):
    lite.source().reply("paid")(lambda event: lite.write("reply") or result())
    assert lite.deliver().status_code == status
    assert (bool(lite.effects()), bool(lite.states())) == (kept, kept)


def test_it_does_not_run_for_what_accept_refuses(lite):
    replying(lite, accept=lambda event: False)
    assert [lite.deliver().json, lite.deliver().json] == [USUAL, USUAL]
    assert (lite.effects(), lite.states()) == ([], {"evt_1": "discarded"})


@pytest.mark.parametrize(("on_conflict", "status"), [("reject", 422), ("acknowledge", 200)])
def test_a_conflict_gets_neither_a_reply_nor_the_first_ones(lite, on_conflict, status):
    replying(lite, handler=False, on_conflict=on_conflict)
    lite.deliver()
    other = lite.deliver(stripe_event(amount=2))
    assert (other.status_code, "text" in other.json, lite.effects()) == (status, False, ["reply"])


def test_without_deduplication_it_runs_for_every_copy(lite):
    replying(lite, handler=False, deduplicate=False)
    assert lite.deliver().data != lite.deliver().data
    assert lite.effects() == ["reply", "reply"]


def test_an_event_from_a_file_never_gets_a_reply(lite, tmp_path, caplog):
    replying(lite)
    (file := tmp_path / "event.json").write_text(json.dumps(stripe_event()))
    lite.cli("replay", "--file", str(file), "--source", "stripe")
    assert (lite.deliver().json, lite.effects()) == (USUAL, ["handler"])
    assert "has no reply to repeat" in caplog.text


def test_backfill_leaves_its_types_for_a_delivery(lite):
    listed = [stripe_event(it, it, created=int(time.time()) - 60) for it in ("paid", "refunded")]
    replying(lite, backfill=lambda since, until: listed)
    lite.cli("backfill", "--since", "1h", "--force", "--yes")
    assert lite.states() == {"refunded": "done"}
    assert lite.deliver(listed[0]).status_code == 201


def test_a_kept_refusal_is_not_run_without_its_reply(make_shop, lite):
    replying(lite, secret="whsec_wrong", keep_refused=5)
    right = make_shop(lite.url)
    replying(right, keep_refused=5)
    body = json.dumps(stripe_event()).encode()
    assert (
        lite.client.post("/webhooks/stripe", data=body, headers=stripe_headers(body)).status_code
        == 401
    )
    with lite.app.app_context():
        lite.hooks._runtime().tally.flush()
    assert "wait for its reply" in right.cli("replay", "--refused").output
    assert (right.effects(), right.states()) == ([], {})


@pytest.mark.parametrize("how", [["--contains", "zoë@example.com"], ["evt_1"]])
def test_erase_searches_and_removes_it(shop, how):
    replying(shop, handler=False)
    shop.deliver()
    shop.cli("erase", "--contains", "someone else", "--yes")
    assert len(stored_replies(shop)) == 1
    shop.cli("erase", *how, "--yes")
    assert (stored_replies(shop), shop.deliver().json, shop.effects()) == ([], USUAL, ["reply"])


def test_it_is_pruned_with_the_payload_and_does_not_run_again(url, make_shop):
    shop = make_shop(url, WEBHOOKS_KEEP_PAYLOADS=timedelta(days=7))
    replying(shop, handler=False)
    with days_ago(8):
        shop.deliver()
    recent = shop.deliver(id="evt_2")
    shop.cli("prune")
    assert (shop.deliver().json, shop.deliver(id="evt_2").data) == (USUAL, recent.data)
    assert (len(stored_replies(shop)), shop.effects()) == (1, ["reply", "reply"])


def test_reset_forgets_it(lite):
    replying(lite)
    first = lite.deliver()
    reset(lite.app)
    assert stored_replies(lite) == []
    assert lite.deliver().data != first.data


def test_it_is_encrypted_and_rekeyed(url, make_shop):
    old, new = Fernet.generate_key(), Fernet.generate_key()

    def having(*keys):
        replying(shop := make_shop(url, WEBHOOKS_ENCRYPTION_KEYS=list(keys)))
        return shop

    first, later = having(old).deliver(), having(new)
    assert [b"example.com" in it for it in stored_replies(later)] == [False]
    assert later.deliver().status_code == 503
    having(new, old).cli("rekey")
    assert (later.deliver().data, later.effects()) == (first.data, ["reply", "handler"])


class Till(Provider):
    """A user's own provider, whose answers must name the request."""

    def verify(self, delivery, secret):
        return delivery.header("X-Till") == secret

    def parse(self, delivery):
        return [ParsedEvent(it["id"], it["type"], it) for it in json.loads(delivery.body)]

    def adapt_reply(self, reply, payload):
        return Answer(reply.status, reply.body.upper(), "text/plain", {"X-For": payload["id"]})


def post_to_till(shop, *types):
    events = [{"id": f"t{number}", "type": each} for number, each in enumerate(types)]
    return shop.client.post("/webhooks/till", json=events, headers={"X-Till": "open sesame"})


def test_a_users_own_provider_can_reply(shop):
    till = shop.source("till", Till(), secret="open sesame")
    till.reply("price.*")(lambda event: shop.write(event.id) or "ten")
    for answer in post_to_till(shop, "price.asked"), post_to_till(shop, "price.asked"):
        assert (answer.text, answer.content_type) == ("TEN", "text/plain")
        assert answer.headers["X-For"] == "t0"
    assert shop.effects() == ["t0"]


def test_a_batch_that_needs_a_reply_is_refused_whole(lite, caplog):
    lite.source("till", Till(), secret="open sesame").reply("price")(lambda event: "ten")
    assert (post_to_till(lite, "sale", "price").status_code, lite.states()) == (500, {})
    assert "One response cannot answer 2 events" in caplog.text
    assert post_to_till(lite, "sale", "sale").json == {"received": ["t0", "t1"]}


@pytest.mark.parametrize(
    ("first", "second", "clash"),
    [
        ("/a", "/a", True),
        ("*", "/a", True),
        ("/a", "/*", True),
        ("a.*", "*.b", True),
        ("issues", "issues.opened", True),
        ("/a", "/b", False),
        ("a.*", "b.*", False),
        ("*.a", "*.b", False),
    ],
)
def test_one_type_has_one_reply(lite, first, second, clash):
    source = lite.source("github", GitHub())
    source.reply(first)(lambda event: "")
    refused = pytest.raises(ConfigurationError, match="One type has one reply")
    with refused if clash else nullcontext():
        source.reply(second)(lambda event: "")
    assert len(source._config.replies.all) == 2 - clash


def test_mistakes_are_refused_at_once(lite):
    async def later(event): ...

    source = lite.source()
    with pytest.raises(ConfigurationError, match="async"):
        source.reply("paid")(later)
    with pytest.raises(ConfigurationError, match="types to answer"):
        source.reply(later)


def test_a_deferred_source_with_only_a_reply_ends_as_done(lite):
    replying(lite, handler=False, defer=True)
    first = lite.deliver()
    assert lite.cli("work", "--burst").exit_code == 0
    assert (lite.states(), lite.deliver().data) == ({"evt_1": "done"}, first.data)


def test_one_that_loses_the_database_gets_503_and_leaves_nothing(shop):
    @shop.source().reply("paid")
    def answer(event):
        shop.write("reply")
        shop.db.session.commit()
        shop.db.session.connection().invalidate()
        return "hello"

    assert (shop.deliver().status_code, shop.effects(), shop.states()) == (503, [], {})
