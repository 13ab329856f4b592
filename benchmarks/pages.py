"""Each dashboard page's time with many events stored, against its time with next to none.

python -m benchmarks.pages [--database KIND] [--events N]
"""

import argparse
import statistics
import time

from tests.support.services import KINDS
from webhooks.model.events import event_key
from webhooks.model.records import State

from .receiver import toolkit
from .stock import database, fill

PAGES = {
    "overview": "/",
    "overview, 7 days": "/?range=7d",
    "source": "/sources/stripe",
    "events": "/events",
    "events, deep page": "/events?until=10d",
    "events by state": "/events?state=dead",
    "events by ID": "/events?id=evt_stock_0",
    "events by absent type": "/events?type=absent",
    "events by absent tenant": "/events?tenant=absent",
    "events by common wildcard": "/events?type=payment*",
    "events by absent wildcard": "/events?type=absent*",
    "one event": f"/events/{event_key('stripe', None, 'evt_stock_0')}",
}


def one_in_a_hundred_dead(number):
    return State.DONE if number % 100 else State.DEAD


def milliseconds(client, path):
    start = time.perf_counter()
    assert client.get(f"/dashboard{path}").status_code == 200
    return 1000 * (time.perf_counter() - start)


def compare(kind, full_url):
    """The median of 15, interleaved. The page of one event needs a database with that one."""
    with database(kind) as empty_url, database(kind) as single_url:
        fill(single_url, 1, one_in_a_hundred_dead)
        empty, single, full = (
            toolkit(it).test_client() for it in (empty_url, single_url, full_url)
        )
        for name, path in PAGES.items():
            clients = (single if name == "one event" else empty), full
            rounds = [[milliseconds(client, path) for client in clients] for _ in range(15)]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            print(f"  {name:26} {few:5.1f} ms {many:7.1f} ms {many / few:6.1f} times", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--database", choices=KINDS, default="sqlite")
    parser.add_argument("--events", type=int, default=1_000_000)
    options = parser.parse_args()
    with database(options.database) as url:
        fill(url, options.events, one_in_a_hundred_dead)
        print(f"{options.database}: empty against {options.events:,} events")
        compare(options.database, url)


if __name__ == "__main__":
    main()
