"""``webhooks.testing.reset``."""

from webhooks.testing import reset


def test_reset_forgets_events_and_keeps_the_apps_rows(shop):
    shop.ledger()
    shop.deliver()
    reset(shop.app)
    shop.deliver()
    assert shop.effects() == ["evt_1", "evt_1"]
