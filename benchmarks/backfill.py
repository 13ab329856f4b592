"""Time and peak memory of ``backfill``, at two sizes, from a stand-in for Stripe on loopback.

python -m benchmarks.backfill [--database KIND] [--events N]
"""

import argparse
import time

import sqlalchemy as sa

from tests.support.services import KINDS

from . import payloads
from .bulk import measure
from .host import Credit
from .stock import database
from .stripe_list import stripe_list

DAY = 86400


def backfill(kind, count):
    """Every event of the last day is missing, and each credits a payment."""
    end = int(time.time())

    def newest_first(key, after):
        for number in range(int(after.removeprefix("evt_")) + 1 if after else 0, count):
            created = end - number * DAY // count
            yield payloads.event(str(number), created) | {"id": f"evt_{number}"}

    with database(kind) as url, stripe_list(newest_first) as list_url:
        command = ["backfill", "--source", "stripe", "--since", "2d", "--force", "--yes"]
        figures = measure(url, *command, env={"FLASK_STRIPE_LIST_URL": list_url})
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            tally = sa.select(sa.func.count(), sa.func.count(Credit.payment.distinct()))
            credits, payments = connection.execute(tally).one()
    if not credits == payments == count:
        raise SystemExit(f"{count:,} events gave {credits:,} credits of {payments:,} payments")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--database", choices=KINDS, default="sqlite")
    parser.add_argument("--events", type=int, default=100_000)
    options = parser.parse_args()
    for count in (options.events // 10, options.events):
        seconds, cpu, peak = backfill(options.database, count)
        figures = f"{seconds:6.1f} s ({cpu:.1f} s of CPU), peak {peak:.0f} MB"
        print(f"{options.database}: {count:7,} events {figures}", flush=True)


if __name__ == "__main__":
    main()
