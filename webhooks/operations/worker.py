"""Running the events that are due. Any number of workers may, on any hosts."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from ..errors import InProgress
from ..model.backoff import backoff
from ..model.logs import log
from ..model.records import now
from ..running.dispatch import Dispatcher
from ..running.plans import DUE
from ..running.source import Source
from ..store import search
from ..store.database import DATABASE_ERRORS
from ..store.dialects import describe
from . import retention

_POLL_SECONDS = 0.5
_OUTAGES_IN_A_BURST = 4


@dataclass
class Worker:
    dispatcher: Dispatcher
    sources: Mapping[str, Source]
    thread_context: Callable[[], AbstractContextManager[object]]
    burst: bool = False
    #: Set it to finish the current events and return.
    stopping: threading.Event = field(default_factory=threading.Event)
    #: In a burst, the keys of events whose last attempt failed.
    failed: set[str] = field(default_factory=set)

    def run(self, concurrency: int) -> None:
        with ThreadPoolExecutor(concurrency, "webhooks-worker") as pool:
            threads = [pool.submit(self._work) for _ in range(concurrency)]
            try:
                prune_at = 0.0
                while not self.stopping.is_set():
                    ended, running = wait(threads, _POLL_SECONDS, FIRST_EXCEPTION)
                    for thread in ended:
                        thread.result()
                    if time.monotonic() >= prune_at:
                        self._prune()
                        prune_at = time.monotonic() + retention.INTERVAL.total_seconds()
                    if not running:
                        return
                log.info("Stopping once the current events are finished.")
            finally:
                self.stopping.set()

    def _work(self) -> None:
        outages = 0
        with self.thread_context():
            while not self.stopping.is_set():
                try:
                    progressed, outages = self._run_due(), 0
                except DATABASE_ERRORS as error:
                    outages += 1
                    if self.burst and outages > _OUTAGES_IN_A_BURST:
                        raise
                    log.warning("The database is unavailable; retrying: %s", describe(error))
                    self.stopping.wait(backoff(outages, 0.2, 5))
                    continue
                if not progressed:
                    if self.burst:
                        return
                    self.stopping.wait(_POLL_SECONDS)

    def _run_due(self) -> bool:
        """One pass over all that is due now. Says whether it changed anything."""
        progressed = False
        for page in search.due(self.dispatcher.database, list(self.sources), now()):
            page.reverse()
            shuffled = False
            while page and not self.stopping.is_set():
                source, key = page.pop()
                try:
                    result = self.dispatcher.process(self.sources[source], key, DUE)
                except InProgress:
                    continue
                if result and result.changed:
                    progressed = True
                    if self.burst:
                        (self.failed.add if result.errors else self.failed.discard)(key)
                elif not shuffled:
                    # Another worker is on the same page. In step, we would meet at every event.
                    random.shuffle(page)
                    shuffled = True
            if self.stopping.is_set():
                break
        return progressed

    def _prune(self) -> None:
        dispatcher = self.dispatcher
        try:
            for _ in retention.prune(dispatcher.database, dispatcher.settings, list(self.sources)):
                if self.stopping.is_set():
                    return
        except DATABASE_ERRORS as error:
            log.warning("Pruning failed, and will be tried again later: %s", describe(error))
