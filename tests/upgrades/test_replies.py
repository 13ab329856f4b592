"""A release that has no replies works beside a process that gives them."""

from ..support.shop import stripe_event


def test_its_worker_runs_only_the_handlers_and_only_after_the_reply(released, blank_url, make_shop):
    released.open(blank_url)
    shop, asked = make_shop(blank_url), []
    source = shop.source("deferred", defer=True)
    source.on("*", name="credit")(lambda event: None)

    @source.reply("paid")
    def answer(event):
        asked.append(event.id)
        if len(asked) == 1:
            raise RuntimeError("not this time")
        return f"answer {len(asked)}"

    try:
        for status, effects in ((500, []), (200, ["credit deferred evt_1"])):
            assert shop.deliver(stripe_event(), "deferred").status_code == status
            released.cli("work", "--burst")
            assert released.effects() == effects
        released.cli("prune")
        assert (shop.deliver(stripe_event(), "deferred").text, len(asked)) == ("answer 2", 2)
    finally:
        released.close()
        shop.close()
