"""Holding a delivery's keys in a window while their handlers run."""

import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from ..errors import Unavailable
from ..running.watchdog import Watchdog
from ..store.window import LEASE_SECONDS, Entry, Mark, WindowKeys

# Apart from the handlers' watchdog, so that a Redis that hangs cannot delay their timeouts.
_renewer = Watchdog("webhooks-leases")


class Lease:
    """Claims the keys in one round trip, and marks them in one more.

    While the block lasts, another thread renews them and writes the marks so far.
    """

    def __init__(self, keys: WindowKeys, source: str, digests: Mapping[str, str]) -> None:
        """Raises :class:`Unavailable`."""
        self._keys, self._source, self._digests = keys, source, digests
        self._holder = secrets.token_hex(8)
        #: The keys that others hold or have marked.
        self.taken = keys.claim(source, digests, self._holder)
        self._waiting = {key for key in digests if key not in self.taken}
        #: What the next round trip writes. A running key stays here until it has ended.
        self._marks: dict[str, Mark] = {}
        self._changing, self._writing = threading.Lock(), threading.Lock()
        self._written_at = self._started_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._waiting:
            _renewer.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        _renewer.remove(self)
        with self._changing:
            left = [key for key, mark in self._marks.items() if mark is Mark.RUNNING]
            self._marks |= dict.fromkeys([*left, *self._waiting], Mark.UNSEEN)
            self._waiting.clear()
        self._write()

    def start(self, key: str) -> bool:
        """False if the key has been given up while it waited for its turn."""
        with self._changing:
            if key not in self._waiting:
                return False
            self._waiting.remove(key)
            self._marks[key], self._started_at = Mark.RUNNING, time.monotonic()
        return True

    def end(self, key: str, mark: Mark) -> None:
        """Only the first mark counts: an event that has been stored is never also done."""
        with self._changing:
            if self._marks.get(key) is Mark.RUNNING:
                self._marks[key] = mark

    def look(self) -> None:
        if time.monotonic() - self._written_at < LEASE_SECONDS / 3:
            return
        with self._changing:
            # A handler that hangs must not keep the rest of its batch from the sender's retry.
            if time.monotonic() - self._started_at > LEASE_SECONDS:
                self._marks |= dict.fromkeys(self._waiting, Mark.UNSEEN)
                self._waiting.clear()
        self._write()

    def _write(self) -> None:
        with self._writing:
            with self._changing:
                marks = self._marks | dict.fromkeys(self._waiting, Mark.RUNNING)
            self._written_at = time.monotonic()
            if not marks:
                return
            entries = {key: Entry(mark, self._digests[key]) for key, mark in marks.items()}
            # Without its mark, a key is free once the lease has run out. That loses nothing.
            with suppress(Unavailable):
                self._keys.mark(self._source, entries, self._holder)
                with self._changing:
                    for key, mark in marks.items():
                        if mark is not Mark.RUNNING:
                            del self._marks[key]
