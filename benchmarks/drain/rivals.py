"""Other ways to run the same handler. Each queues its jobs, works them off and exits.

python -m benchmarks.drain.rivals NAME URL COUNT
"""

import asyncio
import json
import sys

import sqlalchemy as sa

from .. import payloads
from ..host import Credit, host

EVENT = payloads.event("stock")


def credit(session, event):
    payment = event["data"]["object"]
    session.add(Credit(payment=payment["id"], cents=payment["amount"]))
    session.commit()


def floor(engine, dsn, count):
    with sa.orm.Session(engine) as session:
        for _ in range(count):
            credit(session, EVENT)


def procrastinate(engine, dsn, count):
    """Its defaults: psycopg's async pool, and one job at a time in a thread."""
    from procrastinate import App, PsycopgConnector

    app = App(connector=PsycopgConnector(conninfo=dsn))

    @app.task(name="credit")
    def task(event):
        with sa.orm.Session(engine) as session:
            credit(session, event)

    async def main():
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            await task.batch_defer_async(*[{"event": EVENT}] * count)
            analyze(engine)
            await app.run_worker_async(wait=False)

    asyncio.run(main())


def pgqueuer(engine, dsn, count):
    """As its own command runs it: uvloop, asyncpg, batches of 10, and blocking code in threads."""
    import asyncpg
    import uvloop
    from pgqueuer import AsyncpgDriver, Queries, QueueManager
    from pgqueuer.types import QueueExecutionMode

    def task(payload):
        with sa.orm.Session(engine) as session:
            credit(session, json.loads(payload))

    async def main():
        queries = Queries(AsyncpgDriver(await asyncpg.connect(dsn)))
        await queries.install()
        await queries.enqueue(["credit"] * count, [json.dumps(EVENT).encode()] * count, [0] * count)
        analyze(engine)
        manager = QueueManager(queries)

        @manager.entrypoint("credit")
        async def entrypoint(job):
            await asyncio.to_thread(task, job.payload)

        await manager.run(mode=QueueExecutionMode.drain)

    uvloop.run(main())


def analyze(engine):
    """The toolkit's table gets the same when it is filled."""
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("VACUUM ANALYZE")


if __name__ == "__main__":
    name, url, count = sys.argv[1:]
    app, db = host(url)
    dsn = sa.make_url(url).set(drivername="postgresql").render_as_string(hide_password=False)
    with app.app_context():
        rival = {it.__name__: it for it in (floor, procrastinate, pgqueuer)}[name]
        rival(db.engine, dsn, int(count))
