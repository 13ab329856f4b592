"""``replay`` of stored events, ``discard``, ``prune``, ``status`` and ``check``."""

import pytest
import sqlalchemy as sa
from flask_wtf import CSRFProtect

from webhooks.store import removal

from ..support.shop import days_ago, fail, stripe_event


def test_replay_takes_what_failed_oldest_first_and_a_dry_run_changes_nothing(shop):
    shop.ledger()
    fail(shop, "b", "a")
    shop.deliver(id="done")
    assert [each["result"] for each in shop.json("replay", "--dry-run")] == ["would run"] * 2
    assert (shop.effects(), shop.show("a")["attempts"]) == (["done"], 1)
    shop.broken = True
    failing = shop.cli("replay", "a")
    assert (failing.exit_code, "the ledger is broken" in failing.stdout) == (1, True)
    shop.broken = False
    assert [(each["id"], each["state"]) for each in shop.json("replay")] == [
        ("b", "done"),
        ("a", "done"),
    ]
    assert shop.cli("replay", "--since", "1h").stdout == "3 skipped.\n"
    assert shop.effects() == ["done", "b", "a"]
    assert [each["via"] for each in shop.show("a")["replays"]] == ["command line"] * 2


def test_a_new_handler_catches_up_once_and_its_failure_never_overwrites_done(shop):
    source = shop.ledger()
    shop.deliver(id="a")
    shop.deliver(id="b")

    @source.on("paid")
    def receipt(event):
        shop.write(f"receipt {event.id}")
        assert (event.id, event.attempt) != ("b", 2)

    assert shop.cli("replay", "--handler", "receipt").exit_code == 1
    assert shop.states() == {"a": "done", "b": "done"}
    assert [shop.cli("replay", "--handler", "receipt").exit_code for _ in range(2)] == [0, 0]
    assert shop.effects() == ["a", "b", "receipt a", "receipt b"]
    assert "Handlers: credit, receipt" in shop.cli("replay", "--handler", "typo").stderr


def test_force_asks_first(shop):
    shop.ledger()
    shop.deliver()
    assert shop.cli("replay", "evt_1", "--force", input="n\n").exit_code == 1
    assert shop.effects() == ["evt_1"]
    shop.cli("replay", "evt_1", "--force", input="y\n")
    shop.cli("replay", "--source", "stripe", "--force", "--yes")
    shop.broken = True
    assert shop.cli("replay", "evt_1", "--force", "--yes").exit_code == 1
    assert (shop.effects(), shop.states()) == (["evt_1"] * 3, {"evt_1": "done"})


def test_a_discarded_event_runs_only_by_id_with_force(shop):
    shop.ledger()
    fail(shop, "a", "b")
    shop.deliver(id="done")
    assert shop.cli("discard").exit_code == 2
    assert shop.cli("discard", "a", "done").exit_code == 0
    assert shop.states() == {"a": "discarded", "b": "failed", "done": "done"}
    assert shop.deliver(id="a").status_code == 200
    shop.cli("replay", "a")
    shop.cli("replay", "--state", "discarded", "--force", "--yes")
    assert shop.effects() == ["done"]
    shop.cli("replay", "a", "--force", "--yes")
    assert (shop.effects(), shop.states()["a"]) == (["done", "a"], "done")


def test_prune_drops_payloads_then_ids_and_nothing_unfinished(shop, monkeypatch):
    monkeypatch.setattr(removal, "BATCH", 2)
    shop.ledger()
    for days in (121, 31, 29):
        with days_ago(days):
            for copy in "abc":
                shop.deliver(id=f"{days}{copy}")
            fail(shop, f"{days} failed")
    with days_ago(200):
        shop.deliver(stripe_event("121a", other="content"))
    assert shop.cli("prune").stdout == "Dropped 3 payloads, 3 IDs and 0 keys.\n"
    assert shop.cli("prune").stdout == "Dropped 0 payloads, 0 IDs and 0 keys.\n"
    kept = {each: shop.show(each)["payload"] is not None for each in shop.states()}
    assert {each for each in kept if not kept[each]} == {"31a", "31b", "31c"}
    assert {"121 failed", "29a"} <= kept.keys()
    assert len(kept) == 9
    assert shop.show("121a")["state"] == "conflict"
    before = shop.effects()
    duplicate = shop.deliver({**stripe_event("31a"), "pending_webhooks": 0})
    assert (duplicate.headers["Idempotent-Replayed"], shop.effects()) == ("true", before)
    assert shop.deliver(stripe_event("31a", amount=2)).status_code == 422
    forced = shop.cli("replay", "31b", "--force", "--yes")
    assert (forced.exit_code, "pruned" in forced.stdout) == (1, True)


def test_prune_takes_tracebacks_and_every_piece_of_a_payload(shop, monkeypatch):
    monkeypatch.setattr("webhooks.store.rows.PIECE_BYTES", 50)
    shop.ledger()
    with days_ago(31):
        fail(shop, "evt_1")
    assert shop.show()["payload"] == stripe_event()
    shop.cli("discard", "evt_1")
    shop.cli("prune")
    with shop.outside.connect() as connection:
        for table in ("webhooks_pieces", "webhooks_failures"):
            assert connection.scalar(sa.text(f"SELECT count(*) FROM {table}")) == 0


def test_a_redelivery_gives_a_pruned_ignored_event_its_payload_back(shop):
    source = shop.source()
    with days_ago(31):
        shop.deliver()
    shop.cli("work", "--burst")
    assert shop.show()["payload"] is None
    source.on("paid")(lambda event: shop.write(event.payload["id"]))
    assert shop.deliver().status_code == 200
    assert (shop.effects(), shop.show()["payload"]) == (["evt_1"], stripe_event())


def test_status(shop):
    shop.ledger()
    shop.source("quiet")
    fail(shop, "old", "new")
    shop.deliver()
    stripe, quiet = shop.json("status")[:2]
    assert {state: n for state, n in stripe["counts"].items() if n} == {"failed": 2, "done": 1}
    assert (stripe["oldest_unfinished"]["id"], quiet["oldest_unfinished"]) == ("old", None)
    assert "Oldest unfinished: stripe old, failed" in shop.cli("status").stdout


def test_check_fails_until_each_problem_is_dealt_with(shop):
    def complains(of, *remedy):
        result = shop.cli("check")
        assert (result.exit_code, of in result.stdout) == (1, True), result.stdout
        shop.cli(*remedy)
        assert shop.cli("check").exit_code == 0

    shop.config["WEBHOOKS_MAX_ATTEMPTS"] = 2
    shop.ledger()
    fail(shop, "dead", "dead")
    complains("1 dead event", "replay")
    with days_ago(1):
        fail(shop, "late")
    complains("1 event overdue", "work", "--burst")
    shop.deliver(stripe_event("late", amount=2))
    complains("1 conflict", "discard", "late")
    with days_ago(32):
        shop.deliver()
    complains("Pruning is overdue", "prune")


@pytest.mark.parametrize("exempt", [False, True])
def test_check_finds_a_missing_csrf_exemption(lite, exempt):
    lite.config["SECRET_KEY"] = "key"
    lite.ledger()
    csrf = CSRFProtect(lite.app)
    if exempt:
        csrf.exempt(lite.hooks)
    result = lite.cli("check")
    assert (result.exit_code, "csrf.exempt" in result.stdout) == (int(not exempt), not exempt)
    assert lite.deliver().status_code == (200 if exempt else 400)


def test_check_finds_an_outdated_schema(tmp_path, make_shop):
    result = make_shop(f"sqlite:///{tmp_path}/a.db", WEBHOOKS_AUTO_MIGRATE=False).cli("check")
    assert (result.exit_code, "flask webhooks migrate" in result.stdout) == (1, True)
