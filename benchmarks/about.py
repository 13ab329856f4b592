"""Upgrading a release's large table while it takes deliveries, and then ``--about`` on it.

python -m benchmarks.about [--database KIND] [--events N]
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.support.services import KINDS, new_database
from tests.upgrades.fixtures import RELEASES
from tests.upgrades.processes import running_release

from .receiver import toolkit
from .stock import database, fill

SMALL = 1000
EVENTS_A_PAYMENT = 5


def payload(number):
    """Short, so that filling is quick. A search reads no payload."""
    payment = f"pi_{number // EVENTS_A_PAYMENT}"
    return {"id": f"evt_{number}", "type": "paid", "data": {"object": {"id": payment}}}


def timed(runner, *arguments):
    start = time.perf_counter()
    result = runner.invoke(args=["webhooks", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return time.perf_counter() - start, result.stdout


def search(runner, payment):
    seconds, output = timed(runner, "list", "--json", "--about", f"pi_{payment}")
    assert len(list(map(json.loads, output.splitlines()))) == EVENTS_A_PAYMENT
    return seconds


def beside_deliveries(released, name, work):
    """Prints how long ``work`` took, and the slowest delivery to the release meanwhile."""
    has_ended = threading.Event()

    def deliver():
        seconds = []
        for number in count():
            start = time.perf_counter()
            released.deliver("shop", {"id": f"{name} {number}", "type": "paid", "data": {}})
            seconds.append(time.perf_counter() - start)
            if has_ended.wait(0.02):
                return seconds

    before = len(released.effects())
    with ThreadPoolExecutor(1) as pool:
        delivering = pool.submit(deliver)
        try:
            took = work()
        finally:
            has_ended.set()
    seconds = delivering.result()
    assert len(released.effects()) - before == 2 * len(seconds)  # the source has two handlers
    slowest = f"the slowest of {len(seconds):,} deliveries took {1000 * max(seconds):.0f} ms"
    print(f"  {name}: {took:.2f} s; {slowest}", flush=True)


def compare(kind, large, events):
    with database(kind) as url:
        fill(url, SMALL, payload_of=payload)
        small = toolkit(url).test_cli_runner()
        search(small, 0)
        payments = min(SMALL, events) // EVENTS_A_PAYMENT
        spread = events // EVENTS_A_PAYMENT // payments
        rounds = [(search(small, it), search(large, it * spread)) for it in range(payments)]
    few, many = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"  list --about: {many:.1f} ms, and {few:.1f} ms with {SMALL:,}: {many / few:.1f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--database", choices=KINDS, default="sqlite")
    parser.add_argument("--events", type=int, default=1_000_000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        new_database(options.database, folder) as url,
        running_release(next(iter(RELEASES))) as released,
    ):
        runner = toolkit(url).test_cli_runner()
        released.open(url)
        released.cli("migrate")
        fill(url, options.events, payload_of=payload)
        print(f"{options.database}: {options.events:,} events", flush=True)
        beside_deliveries(released, "upgrade", lambda: timed(runner, "migrate")[0])
        beside_deliveries(released, "first search, which indexes", lambda: search(runner, 0))
        compare(options.database, runner, options.events)


if __name__ == "__main__":
    main()
