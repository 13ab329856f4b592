"""Each client, through the command, and then the deliveries that come late."""

import pytest
import time_machine

from . import vendors
from .vendors import SINCE, UNTIL


@pytest.mark.parametrize("api", vendors.VENDORS)
def test_events_run_oldest_first_and_a_late_delivery_changes_nothing(shop, mock, api):
    vendor = api(mock)
    client = vendor.client()
    provider = client.provider()
    shop.ledger("vendor", provider, secret="hooks:a-password", backfill=client)
    vendor.serve([3, 2], cursor=2)
    vendor.serve([1])
    deliveries = [vendor.delivery(minute) for minute in (1, 2, 3)]
    ids = [provider.parse(each)[0].id for each in deliveries]
    with time_machine.travel(UNTIL):
        result = shop.cli("backfill", "--since", SINCE.isoformat(), "--force", "--yes")
        assert result.exit_code == 0, result.output
        assert shop.effects() == ids
        for each in deliveries:
            assert shop.deliver(each.body, "vendor", headers=each.headers).status_code == 200
    assert shop.effects() == ids


def test_a_connected_accounts_event_gets_the_tenant_of_its_delivery(shop, mock):
    stripe = vendors.Stripe(mock)
    client = stripe.client(accounts=["acct_1"])
    shop.ledger(backfill=client, tenant=lambda event: event.payload.get("account"))
    stripe.serve([1])
    with time_machine.travel(UNTIL):
        shop.cli("backfill", "--since", "2h", "--force", "--yes")
        assert shop.effects() == ["evt_1"]
        assert shop.deliver(stripe.event(1) | {"account": "acct_1"}).status_code == 200
    assert shop.effects() == ["evt_1"]
