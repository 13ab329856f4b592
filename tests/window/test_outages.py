"""No outage loses an event. The repeats that the manual admits are here and in test_leases."""

import logging
import signal

import pytest
import redis

from webhooks import Window

from ..support.servers import eventually
from ..support.shop import stripe_event
from .helpers import batch, batch_source, marks, rows


@pytest.fixture
def window(own_redis):
    return Window(own_redis.client, seconds=3600)


def until_the_window_is_back(shop):
    """Deliveries alone must be enough to notice it."""
    numbers = iter(range(10_000))

    def is_not_stored():
        event_id = f"probe_{next(numbers)}"
        assert shop.deliver(id=event_id).status_code == 200
        return event_id not in shop.states()

    eventually(is_not_stored)


def test_events_are_stored_while_redis_is_stopped(shop, window, own_redis, caplog):
    shop.ledger(deduplicate=window)
    assert shop.cli("check").exit_code == 0
    own_redis.stop()
    assert [shop.deliver().status_code for _ in range(3)] == [200] * 3
    assert (shop.effects(), shop.states()) == (["evt_1"], {"evt_1": "done"})
    (error,) = [it for it in caplog.records if it.levelno == logging.ERROR]
    assert "Redis cannot be used" in error.message
    checked = shop.cli("check")
    assert checked.exit_code == 1
    assert "stripe: Redis cannot be used (ConnectionError" in checked.output
    own_redis.start()
    until_the_window_is_back(shop)
    assert "Redis can be used again" in caplog.text
    assert shop.cli("check").exit_code == 0


def test_only_one_delivery_waits_for_a_redis_that_hangs(lite, own_redis):
    sent = []

    class Counting(redis.Redis):
        def evalsha(self, sha, count, *arguments):
            sent.append(arguments[0])
            return super().evalsha(sha, count, *arguments)

    client = Counting(host="127.0.0.1", port=own_redis.port, socket_timeout=0.3, retry=None)
    lite.ledger(deduplicate=Window(client, seconds=60))
    own_redis.process.send_signal(signal.SIGSTOP)
    assert [lite.deliver(id=f"evt_{n}").status_code for n in range(5)] == [200] * 5
    assert len(lite.states()) == 5
    assert len([key for key in sent if "probe" not in key]) == 1


def test_events_are_stored_while_redis_is_full(lite, window, own_redis):
    lite.ledger(deduplicate=window)
    own_redis.client.config_set("maxmemory", 1)
    assert lite.deliver().status_code == 200
    assert lite.states() == {"evt_1": "done"}
    assert "maxmemory" in lite.cli("check").output


def test_redis_stops_during_a_batch(shop, window, own_redis):
    @batch_source(shop, window).on("*")
    def credit(event):
        shop.write(event.id)
        if event.id == "b":
            own_redis.stop()
            raise RuntimeError("and this one fails")

    assert shop.deliver(batch("a", "b", "c"), "batches").status_code == 500
    assert (shop.effects(), shop.states()) == (["a", "c"], {"b": "failed"})


def test_a_flush_during_a_handler_still_leaves_the_mark(lite, window, own_redis):
    @lite.source(deduplicate=window).on("*")
    def credit(event):
        lite.write(event.id)
        own_redis.client.flushall()
        own_redis.client.script_flush()

    assert [lite.deliver().status_code for _ in range(2)] == [200, 200]
    assert lite.effects() == ["evt_1"]


def test_a_failed_event_outlives_a_flush(shop, window, own_redis):
    shop.ledger(deduplicate=window)
    shop.broken = True
    assert shop.deliver().status_code == 500
    own_redis.client.flushall()
    assert shop.deliver().status_code == 500
    assert marks(own_redis.client, "webhooks") == ["stored"]
    own_redis.client.flushall()
    shop.broken = False
    assert shop.cli("replay", "evt_1").exit_code == 0
    assert (shop.effects(), shop.states()) == (["evt_1"], {"evt_1": "done"})


def test_a_failure_that_cannot_be_stored_is_not_acknowledged(make_shop, tmp_path, window):
    folder = tmp_path / "not there yet"
    shop = make_shop(f"sqlite:///{folder}/shop.db")
    source, ran = batch_source(shop, window), []
    source.on("*", name="first")(lambda event: ran.append(event.id))

    @source.on("*")
    def second(event):
        if event.id == "b" and not folder.exists():
            raise RuntimeError("not yet")

    assert shop.deliver(batch("a", "b", "c"), "batches").status_code == 503
    folder.mkdir()
    assert shop.deliver(batch("a", "b", "c"), "batches").status_code == 200
    assert ran == ["a", "b", "b", "c"]  # an admitted repeat: the handler before the failure


def test_a_repeat_after_the_window_runs_again(lite, own_redis):
    lite.ledger(deduplicate=Window(own_redis.client, seconds=0.2))
    lite.deliver()
    eventually(lambda: not marks(own_redis.client, "webhooks"))
    lite.deliver()
    assert lite.effects() == ["evt_1"] * 2


def test_a_repeat_after_a_flush_runs_again(lite, window, own_redis):
    lite.ledger(deduplicate=window)
    lite.deliver()
    own_redis.client.flushall()
    assert [lite.deliver().status_code for _ in range(2)] == [200, 200]
    assert (lite.effects(), rows(lite)) == (["evt_1"] * 2, {})


def test_copies_on_both_sides_of_an_outage_run_again(lite, window, own_redis):
    lite.ledger(deduplicate=window)
    lite.deliver(id="before")
    own_redis.stop()
    lite.deliver(id="before")
    lite.deliver(id="during")
    own_redis.start()
    until_the_window_is_back(lite)
    lite.deliver(id="during")
    assert [it for it in lite.effects() if "probe" not in it] == ["before"] * 2 + ["during"] * 2


def test_a_copy_from_a_file_runs_again(lite, window):
    lite.ledger(deduplicate=window)
    lite.deliver()
    event = '{"id": "evt_1", "type": "paid", "created": 1797000000, "data": {"object": {}}}'
    assert lite.cli("replay", "--file", "-", "--source", "stripe", input=event).exit_code == 0
    assert lite.effects() == ["evt_1"] * 2


def test_once_makes_a_handler_exact_again(shop, window, own_redis):
    source = shop.source(deduplicate=window)
    source.on("*", name="credit", once=lambda event: event.id)(lambda event: shop.write(event.id))
    for _ in range(2):
        assert shop.deliver(stripe_event()).status_code == 200
        own_redis.client.flushall()
    assert (shop.effects(), shop.states()) == (["evt_1"], {})


def test_any_error_of_the_client_is_an_outage(lite, own_redis):
    class Expired(redis.CredentialProvider):
        def get_credentials(self):
            raise LookupError("the token has expired")

    own_redis.client.config_set("requirepass", "token")
    client = redis.Redis(host="127.0.0.1", port=own_redis.port, credential_provider=Expired())
    lite.ledger(deduplicate=Window(client, seconds=60))
    assert (lite.deliver().status_code, lite.states()) == (200, {"evt_1": "done"})
    assert "Redis cannot be used" in lite.cli("check").output


def test_a_copy_of_an_event_from_before_the_window_runs_again(lite, make_shop, window):
    lite.ledger()
    lite.deliver()
    later = make_shop(lite.url)
    later.ledger(deduplicate=window)
    later.deliver()
    assert lite.effects() == ["evt_1"] * 2


@pytest.mark.parametrize("kind", ["postgresql"])
def test_a_commit_whose_answer_is_lost_runs_again(shop, window, monkeypatch):
    def commit_and_lose_the_answer(connection):
        monkeypatch.undo()
        connection.commit()
        connection.dbapi_connection.close()
        raise shop.db.engine.dialect.dbapi.OperationalError("the connection is closed")

    @shop.source(deduplicate=window).on("*")
    def credit(event):
        shop.write(event.id)
        if event.attempt == 1:
            shop.db.session.flush()
            monkeypatch.setattr(shop.db.engine.dialect, "do_commit", commit_and_lose_the_answer)

    assert [shop.deliver().status_code for _ in range(2)] == [503, 200]
    assert shop.effects() == ["evt_1"] * 2
