"""What only Chargebee's client does. ``test_every_client.py`` has the rest."""

import pytest

from webhooks import ConfigurationError

from .test_every_client import assert_no_credential, failure, times
from .vendors import KEY, Chargebee, at


@pytest.mark.parametrize(
    "site",
    [
        "elsewhere.test/",
        "elsewhere.test#",
        "elsewhere.test?",
        "elsewhere.test\\",
        "user@elsewhere.test/",
        "elsewhere:443/",
        "acme.chargebee.com",
        "https://acme",
        "acme%2f",
        "acme\n",
        "acmé",
        "a" * 64,
        "",
        None,
        KEY,
    ],
)
def test_a_site_name_cannot_change_the_host(mock, site):
    with pytest.raises(ConfigurationError, match="only the site's name") as caught:
        Chargebee(mock).client(site=site)
    assert_no_credential(caught.value)


def test_an_error_that_quotes_the_plain_key_is_masked(mock):
    vendor = Chargebee(mock)
    vendor.answer(status=403, json={"message": f"{KEY} may not read events"})
    failure(vendor, "<secret> may not read events")


def test_a_function_may_give_the_key(mock):
    vendor = Chargebee(mock)
    vendor.serve([1])
    assert times(vendor, key=lambda: KEY) == [at(1)]
    assert vendor.requests()[0].headers["Authorization"] == f"Basic {vendor.token}"
