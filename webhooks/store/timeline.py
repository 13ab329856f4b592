"""Putting any number of events in order of time, in constant memory."""

import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Generic, TypeVar

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12
T = TypeVar("T")


class Timeline(Generic[T]):
    """Holds items in a temporary file that has no name. Use it with ``contextlib.closing``.

    Of items with one time, the first to be added comes first. If the times mostly fell as items
    were added, they were listed newest first, so the last comes first.
    """

    def __init__(self) -> None:
        # The items hold payloads, so they reach the disk under a key that is only in memory.
        self._cipher = AESGCM(AESGCM.generate_key(256))
        self._file = sqlite3.connect("")
        self._run("PRAGMA temp_store = FILE")
        self._run("CREATE TABLE items (time REAL, batch INTEGER, item BLOB)")
        self._batches, self._trend = 0, 0
        self._previous: tuple[float, float] | None = None

    def add_batch(self, items: Iterable[tuple[datetime, T]]) -> None:
        """Items whose order among themselves is known: on a tie, it is never reversed."""
        times = []
        for time, item in items:
            times.append(time.timestamp())
            nonce = os.urandom(_NONCE_BYTES)
            encrypted = nonce + self._cipher.encrypt(nonce, pickle.dumps(item), None)
            row = (times[-1], self._batches, encrypted)
            self._run("INSERT INTO items VALUES (?, ?, ?)", *row)
        if times:
            span = min(times), max(times)
            if self._previous and span != self._previous:
                self._trend += 1 if span > self._previous else -1
            self._batches, self._previous = self._batches + 1, span

    def oldest_first(self, *, listed_newest_first: bool = False) -> Iterator[T]:
        """``listed_newest_first`` settles ties where the times show no direction."""
        backward = self._trend < 0 if self._trend else listed_newest_first
        order = f"time, batch {'DESC' if backward else 'ASC'}"
        self._run(f"CREATE INDEX in_order ON items ({order})")
        for (item,) in self._run(f"SELECT item FROM items ORDER BY {order}, rowid"):
            yield pickle.loads(self._cipher.decrypt(item[:_NONCE_BYTES], item[_NONCE_BYTES:], None))

    def close(self) -> None:
        self._file.close()

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._file.execute(statement, values)
        except sqlite3.OperationalError as error:
            message = f"Cannot sort events in a temporary file: {error}. TMPDIR sets its place."
            raise OSError(message) from error
