"""A client for the shop's ``POST /charges`` that is safe to retry.

python samples/charge_client.py http://127.0.0.1:8000 4200
"""

import sys
import uuid

import requests
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_random_exponential


def worth_retrying(error):
    if isinstance(error, requests.HTTPError):
        return error.response.status_code in (409, 429) or error.response.status_code >= 500
    no_answer = (
        requests.ConnectionError,
        requests.Timeout,
        requests.exceptions.ChunkedEncodingError,
    )
    return isinstance(error, no_answer)


def charge(shop, customer, cents):
    # One key for the intent. A key for each attempt would make each retry a new charge.
    headers = {"Idempotency-Key": str(uuid.uuid4()), "X-Customer": customer}

    @retry(
        retry=retry_if_exception(worth_retrying),
        wait=wait_random_exponential(multiplier=0.2, max=10),
        stop=stop_after_attempt(8),
        reraise=True,
    )
    def attempt():
        response = requests.post(
            f"{shop}/charges", json={"cents": cents}, headers=headers, timeout=10
        )
        response.raise_for_status()
        return response.json()

    return attempt()


if __name__ == "__main__":
    print(charge(sys.argv[1], "cus_sample_1", int(sys.argv[2])))
