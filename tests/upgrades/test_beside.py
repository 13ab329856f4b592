"""A rolling deploy: a process of a release and one of today's code share a database."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from ..support.servers import at_once, eventually
from . import story
from .checks import CHECKS, assert_agrees, new_effects
from .story import NOON, charge, event


@pytest.fixture
def both(released, today, blank_url):
    for host in (released, today):
        host.set_clock(story.TODAY)
        host.open(blank_url)
    yield released, today
    for host in (released, today):
        host.close()


@pytest.fixture(params=["release first", "today first"])
def pair(request, both):
    """The first makes the tables. A release then has them upgraded while it runs."""
    first, second = both if request.param == "release first" else reversed(both)
    for host in (first, second):
        assert story.listed(host) == []
    return first, second


def test_each_carries_on_from_what_the_other_wrote(pair, today, released):
    writer, reader = pair
    notes = story.live(writer)
    reports = {writer: notes["report"], reader: story.report(reader)}
    assert_agrees(reports[today], reports[released])
    for check in CHECKS:
        check(reader, notes)
    # The writer must also cope with its own rows once the other has changed them.
    writer.set_clock(story.AN_HOUR_LATER)
    with new_effects(writer):
        writer.cli("work", "--burst")
    assert story.listed(writer, "--state", "failed") == []
    assert_agrees({"list": story.listed(today)}, {"list": story.listed(released)})


def while_working(host, gate, call, meanwhile):
    """Returns what ``meanwhile()`` did while ``call`` was held in the middle of its work."""
    host.set_trouble(gate)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(call)
        eventually(lambda: gate.exists() or held.done())
        try:
            return meanwhile()
        finally:
            gate.unlink()
            held.result()


def test_each_sees_the_others_locks(pair, kind, tmp_path):
    holder, other = pair
    during = partial(while_working, holder, tmp_path / "gate")

    def copy_during(method, *arguments):
        return during(*(partial(getattr(host, method), *arguments) for host in pair))

    with new_effects(other, "credit stripe held", "once held", "charge held"):
        assert copy_during("deliver", "stripe", event("held"))["status"] == 409
        assert copy_during("once", "held") == "in progress"
        assert copy_during("post", *charge("held"))["status"] == 409
    if kind == "sqlite":
        return  # it has one writer at a time, so a second event cannot even be stored meanwhile
    for type, effect in {"refunded": "refund", "updated": "update"}.items():
        first = event(f"first {type}", type, order=1)
        second = event(f"second {type}", type, NOON - 1, order=1)
        with new_effects(other, f"{effect} shop first {type}"):
            answer = during(
                partial(holder.deliver, "shop", first), partial(other.deliver, "shop", second)
            )
            assert answer["status"] == 503
            assert other.deliver("shop", second)["status"] == 200


def test_copies_raced_at_both_take_effect_once(both):
    """The first race is also to make the tables."""

    def race(method, *arguments):
        return at_once(partial(getattr(host, method), *arguments) for host in both)

    names = [f"raced-{number}" for number in range(10)]
    kinds = ("credit stripe", "credit deferred", "once", "charge")
    with new_effects(both[0], *(f"{kind} {name}" for kind in kinds for name in names)):
        for name in names:
            for source in ("stripe", "deferred"):
                answers = race("deliver", source, event(name))
                assert {answer["status"] for answer in answers} in ({200}, {200, 409})
            results = [each for each in race("once", name) if each != "in progress"]
            assert results[0] == results[-1]
            assert {each["status"] for each in race("post", *charge(name))} in ({201}, {201, 409})
        race("cli", "work", "--burst")
