"""The provider's side of backfill: what it lists, and which events it never delivers."""

import threading
import time


class Vendor:
    def __init__(self, kill):
        """``kill(pid)`` kills the worker that is reading a page."""
        self._kill, self._lock = kill, threading.Lock()
        self._listed = {"inline": {}, "deferred": {}}
        self._started = {}
        #: The IDs of the events that only a backfill can bring.
        self.dropped = set()
        #: The first worker that asks for a page with one of these IDs is killed.
        self.fatal_to_list = set()

    def happen(self, source, event, *, listed):
        """Dates an event on first use. Its ``created`` was the seconds since its key's start."""
        with self._lock:
            if event["created"] < 2:
                # Backfill takes nothing from the future, nor from before the first delivery.
                start = self._started.setdefault(event["data"]["object"]["id"], int(time.time()))
                event["created"] += start - 1
            if listed:
                self._listed[source][event["id"]] = event

    def forget(self):
        with self._lock:
            self._listed = {source: {} for source in self._listed}

    def newest_first(self, key, after):
        with self._lock:
            events = list(self._listed[key.partition(":")[0]].values())
        events.sort(key=lambda event: (event["created"], event["id"]), reverse=True)
        ids = [event["id"] for event in events]
        return events[ids.index(after) + 1 :] if after in ids else events

    def before_answering(self, key, page):
        with self._lock:
            fatal = next((it["id"] for it in page if it["id"] in self.fatal_to_list), None)
            self.fatal_to_list.discard(fatal)
        if fatal:
            self._kill(int(key.partition(":")[2]))
