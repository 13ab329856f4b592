"""A process of a release cannot give an erased event its payload again."""

import json

from ..support.traces import traces
from . import story
from .checks import new_effects

ANN = "ann-lindqvist"


def test_a_release_leaves_erased_events_empty(released, today, blank_url):
    for host in (released, today):
        host.set_clock(story.TODAY)
        host.open(blank_url)
    done, failed = (story.event(name, email=ANN) for name in ("done", "failed"))
    released.deliver("stripe", done)
    released.set_trouble("error")
    released.deliver("stripe", failed)
    released.set_trouble(None)
    assert "Erased 2 events." in today.cli("erase", "--contains", ANN, "--yes")
    with new_effects(today):
        for event in (done, failed):
            assert released.deliver("stripe", event)["status"] == 200
            options = ["--file", "-", "--source", "stripe", "--force", "--yes"]
            released.cli("replay", event["id"], *options, input=json.dumps(event))
            assert released.json("show", event["id"])[0]["payload"] is None
    assert traces(blank_url, ANN) == set()
    # It does keep other content under the same ID, until today's code prunes.
    released.deliver("stripe", story.event("done", email=ANN, amount=2))
    assert traces(blank_url, ANN) == {"webhooks_events.content"}
    today.cli("prune")
    assert traces(blank_url, ANN) == set()
    for host in (released, today):
        host.close()
