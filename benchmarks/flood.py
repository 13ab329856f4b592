"""A flood of requests that get 401: how fast they are answered, and what the database does."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

from tests.support.servers import ROOT
from webhooks import Webhooks
from webhooks.providers import Stripe

from . import payloads
from .host import host
from .load import drive, serving, signed_request

WORKERS = 2
KEPT = 1000


def receiver(url, commits, keep):
    """Adds a byte to the file ``commits`` for each commit. Release 0.1.0 can run it too."""
    app, db = host(url)
    hooks = Webhooks(db)
    options = {"keep_refused": keep} if keep else {}
    hooks.source("stripe", Stripe(), secret="whsec_not_the_senders", **options)
    app.register_blueprint(hooks, url_prefix="/webhooks")
    tally = os.open(commits, os.O_WRONLY | os.O_APPEND)
    with app.app_context():
        sa.event.listen(db.engine, "commit", lambda connection: os.write(tally, b"."))
    return app


def flood(kind, name, request, keep, options, checkout=None):
    from .stock import database  # the receiver must not need more than the released package has

    with database(kind) as url, tempfile.TemporaryDirectory() as folder:
        (commits := Path(folder, "commits")).touch()
        # The server imports from a folder that holds the package to measure.
        Path(folder, "webhooks").symlink_to(Path(checkout or ROOT, "webhooks").resolve())
        env = {"GUNICORN_CMD_ARGS": f"--pythonpath {folder}"}
        with serving(f"flood:receiver({url!r}, {str(commits)!r}, {keep})", WORKERS, env) as port:
            start = time.perf_counter()
            runs = [drive(port, [request] * options.requests, 401) for _ in range(options.rounds)]
            time.sleep(2)  # for the last counts
            seconds, writes = time.perf_counter() - start, commits.stat().st_size
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            counts = "SELECT count(*), coalesce(sum(total), 0) FROM webhooks_refusal_counts"
            rows, counted = connection.exec_driver_sql(counts).one()
            kept = connection.scalar(sa.text("SELECT count(*) FROM webhooks_kept_refusals"))
    print(
        f"  {name:14} {statistics.median(run.rate for run in runs):6,.0f} a second; {writes} "
        f"writes by {WORKERS} processes in {seconds:.1f} s; {counted:,} of "
        f"{options.rounds * options.requests:,} counted in {rows} rows; {kept:,} kept",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", "postgresql", "mariadb"], action="append")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=3000, help="in each round")
    parser.add_argument("--against", metavar="FOLDER", help="a checkout of another release")
    options = parser.parse_args()
    forged = signed_request(payloads.body("flood"))
    unsigned = forged.replace(b"Stripe-Signature", b"X-Nothing")
    for kind in options.database or ["sqlite", "postgresql"]:
        print(kind)
        flood(kind, "unsigned", unsigned, 0, options)
        flood(kind, "forged, kept", forged, KEPT, options)
        if options.against:
            flood(kind, "other release", unsigned, 0, options, options.against)


if __name__ == "__main__":
    main()
