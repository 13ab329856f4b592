"""Posting a signed event over HTTP, and retrying as a provider does."""

import time
from collections.abc import Callable

import requests

from ..model.backoff import backoff
from ..providers.kit.base import Delivery

ATTEMPTS = 6
TIMEOUT_SECONDS = 30
_LONGEST_WAIT = 30


def post(
    url: str, sign: Callable[[], Delivery], on_retry: Callable[[str, float], None]
) -> requests.Response:
    """The last response. Raises ``requests.RequestException`` if the last attempt got none."""
    for attempt in range(1, ATTEMPTS):
        wait = backoff(attempt, 0.25, _LONGEST_WAIT)
        try:
            response = _post_once(url, sign())
        except (requests.ConnectionError, requests.Timeout) as error:
            cause = type(error).__name__
        else:
            if response.status_code not in (409, 429) and response.status_code < 500:
                return response
            cause, asked = str(response.status_code), response.headers.get("Retry-After", "")
            if asked.isdecimal():
                wait += min(int(asked[:9]), _LONGEST_WAIT)
        on_retry(cause, wait)
        time.sleep(wait)
    return _post_once(url, sign())


def _post_once(url: str, delivery: Delivery) -> requests.Response:
    # Signing may have added to the query.
    _, mark, query = delivery.url.partition("?")
    return requests.post(
        url.partition("?")[0] + mark + query,
        data=delivery.body,
        headers=dict(delivery.headers),
        timeout=TIMEOUT_SECONDS,
        allow_redirects=False,
    )
