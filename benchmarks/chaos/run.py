"""One run: deliveries and faults in a seeded order, and then the audit."""

import http.client
import json
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import sqlalchemy as sa

from tests.support.servers import eventually, gunicorn, process
from tests.support.shop import stripe_event, stripe_headers
from webhooks.model.backoff import backoff

from .app import HANDLERS, Effect, Model

SENDERS = 12
COPIES = 3
TRIES = 200
NO_ANSWER = (OSError, http.client.HTTPException)


class Run:
    def __init__(self, database, events, seed, breakage):
        self.database, self.events, self.seed = database, events, seed
        self.app = f"benchmarks.chaos.app:create({database.app_url!r}, {seed}, {breakage!r})"
        self.engine = sa.create_engine(database.url, poolclass=sa.NullPool)
        self.answers, self.faults = Counter(), Counter()
        #: When each event was first answered with 200.
        self.acknowledged = {}
        self._workers, self._stack = [None, None], ExitStack()
        self._one_fault, self._tally = threading.Lock(), threading.Lock()

    def perform(self):
        Model.metadata.create_all(self.engine)
        with self._stack, gunicorn(self.app, {}, 3, 4, stderr=subprocess.DEVNULL) as self._server:
            self._keep_workers_running()
            with ThreadPoolExecutor(SENDERS) as pool:
                try:
                    list(pool.map(lambda step: step(), self._script()))
                finally:
                    pool.shutdown(cancel_futures=True)
            eventually(lambda: self._keep_workers_running() or not self._unfinished(), 600)

    def violations(self):
        effects = defaultdict(list)
        with self.engine.connect() as connection:
            for effect in connection.execute(sa.select(Effect)):
                effects[effect.event, effect.handler].append(effect.settled_at)
        for event, acknowledged_at in sorted(self.acknowledged.items()):
            for handler in HANDLERS:
                found = effects[event, handler]
                if len(found) != 1:
                    yield f"{event}: {handler} took effect {len(found)} times"
                elif found[0] > acknowledged_at:
                    yield f"{event}: acknowledged, lost, and saved only by a later copy"

    def _script(self):
        """Half the copies follow the first at once, to race it. The rest come at any time."""
        dice, timed = random.Random(self.seed), []
        for number in range(self.events):
            deliver = partial(self._deliver, dice.choice(["inline", "inline", "deferred"]), number)
            first = dice.random()
            timed += [(dice.choice([first, dice.random()]), deliver) for _ in range(COPIES - 1)]
            timed.append((first, deliver))
        kills = max(self.events // 50, 10)
        faults = {
            "web worker kills": [self._kill_web_worker] * (kills - kills // 5),
            "worker kills": [partial(self._kill_worker, n % 2) for n in range(kills // 5)],
            "cuts": [self.database.cut] * (kills // 5),
            "restarts": [self.database.restart] * (1 + kills // 100),
        }
        for name, calls in faults.items():
            timed += [(dice.uniform(0.02, 0.9), partial(self._inflict, name, it)) for it in calls]
        return [step for _, step in sorted(timed, key=lambda each: each[0])]

    def _deliver(self, source, number):
        event_id = f"evt_{number}"
        body = json.dumps(stripe_event(event_id)).encode()
        for attempt in range(1, TRIES):
            try:
                status, _ = self._request("POST", f"/webhooks/{source}", body, stripe_headers(body))
            except NO_ANSWER:
                status = "none"
            with self._tally:
                self.answers[status] += 1
                if status == 200:
                    self.acknowledged.setdefault(event_id, time.time())
                    return
            if status not in (409, 500, 503, "none"):
                raise SystemExit(f"{event_id} was answered with {status}")
            time.sleep(backoff(attempt, 0.02, 1))
        raise SystemExit(f"{event_id} was not accepted in {TRIES} tries")

    def _request(self, *request):
        connection = http.client.HTTPConnection(self._server.removeprefix("http://"), timeout=60)
        try:
            connection.request(*request)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def _inflict(self, name, fault):
        with self._one_fault:
            fault()
            self.faults[name] += 1
            self._keep_workers_running()

    def _kill_web_worker(self):
        def killed():
            with suppress(*NO_ANSWER):  # it has died by itself
                os.kill(int(self._request("GET", "/pid")[1]), signal.SIGKILL)
                return True

        eventually(killed)

    def _kill_worker(self, index):
        self._keep_workers_running()
        self._workers[index].kill()
        self._workers[index].wait()

    def _keep_workers_running(self):
        command = ["flask", "--app", self.app, "webhooks", "work", "--concurrency", 2]
        for index, worker in enumerate(self._workers):
            if worker is None or worker.poll() == -signal.SIGKILL:
                started = process(*command, stderr=subprocess.DEVNULL)
                self._workers[index] = self._stack.enter_context(started)
            elif worker.returncode is not None:
                raise SystemExit(f"A worker gave up, with exit status {worker.returncode}")

    def _unfinished(self):
        with self.engine.connect() as connection:
            query = "SELECT count(*) FROM webhooks_events WHERE state IN ('pending', 'failed')"
            return connection.scalar(sa.text(query))
