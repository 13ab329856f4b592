"""The example bodies of vendors whose requests need only a credential."""

import pytest

from webhooks.providers import Chargebee, Delivery, Postmark, RevenueCat

from .suite import PUBLISHED


@pytest.mark.parametrize("provider", [Chargebee, Postmark, RevenueCat])
def test_each_is_accepted_under_an_id_of_its_own(lite, provider):
    paths = sorted((PUBLISHED.parent / "published" / provider.__name__.lower()).glob("*.json"))
    if not paths:
        pytest.skip("the vendors' own examples are not beside this checkout, in ../shared")
    seen, secret = [], "hooks:a-password"
    lite.source("source", provider(), secret=secret).on("*")(seen.append)
    for path in paths:
        delivery = provider().sign(Delivery(path.read_bytes()), secret)
        headers = dict(delivery.headers)
        answer = lite.client.post("/webhooks/source", data=delivery.body, headers=headers)
        assert answer.status_code == 200, path.name
    assert len({event.id for event in seen}) == len(paths)
    assert all(event.type and event.occurred_at for event in seen)
