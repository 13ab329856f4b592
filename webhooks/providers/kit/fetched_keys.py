"""Public keys that a request names by ID. Anyone can make up an ID, so fetches are rationed."""

import threading
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Generic, TypeVar

from ...errors import InvalidSignature, Unavailable
from .certificates import MAX_CACHED, MAX_SECONDS

KEY_SECONDS = 3600
DENIAL_SECONDS = 60
FETCH_INTERVAL = 10
MAX_REMEMBERED_IDS = 10_000

Key = TypeVar("Key")
Value = TypeVar("Value")


class FetchedKeys(Generic[Key]):
    """One vendor's keys. Each lane allows one fetch in ``FETCH_INTERVAL`` seconds.

    An unknown ID moves to the next lane each time it is turned away. A vendor's new key comes back
    with every event and retry, so it overtakes IDs that a stranger uses once. One lane is enough
    if a fetch brings all the keys.
    """

    def __init__(self, *, lanes: int) -> None:
        self._lanes = lanes
        self._fetching = threading.Lock()
        self._keys: dict[str, tuple[Key, float]] = {}
        self._denied_until: dict[str, float] = {}
        self._times_turned_away: dict[str, int] = {}
        self._lane_closed_until: dict[int | str, float] = {}

    def get(self, key_id: str, fetch: Callable[[], Mapping[str, Key]]) -> Key:
        """``fetch`` gives keys by ID, and leaves out ``key_id`` if the vendor has no such key."""
        if (key := self._cached(key_id)) is not None:
            return key
        if not self._fetching.acquire(timeout=MAX_SECONDS):
            raise Unavailable("another request is still fetching a signing key")
        try:
            if (key := self._cached(key_id)) is not None:
                return key
            self._take_turn(key_id)
            found = fetch()
            self._times_turned_away.pop(key_id, None)
            for name, key in found.items():
                _put(self._keys, name, (key, monotonic() + KEY_SECONDS), MAX_CACHED)
            if key_id in found:
                return found[key_id]
            self._keys.pop(key_id, None)
            _put(self._denied_until, key_id, monotonic() + DENIAL_SECONDS, MAX_REMEMBERED_IDS)
            raise _no_such_key()
        finally:
            self._fetching.release()

    def _cached(self, key_id: str) -> Key | None:
        key, fresh_until = self._keys.get(key_id, (None, 0))
        if monotonic() < fresh_until:
            return key
        if monotonic() < self._denied_until.get(key_id, 0):
            raise _no_such_key()
        return None

    def _take_turn(self, key_id: str) -> None:
        times = self._times_turned_away.get(key_id, 0)
        # A key that was real an hour ago has a lane of its own, which strangers cannot fill.
        lane = key_id if key_id in self._keys else times % self._lanes
        if monotonic() < self._lane_closed_until.get(lane, 0):
            _put(self._times_turned_away, key_id, times + 1, MAX_REMEMBERED_IDS)
            raise Unavailable(
                f"the signing key is not known yet, and the last fetch was under {FETCH_INTERVAL} s"
                " ago"
            )
        self._lane_closed_until[lane] = monotonic() + FETCH_INTERVAL


def _no_such_key() -> InvalidSignature:
    return InvalidSignature("the provider has no signing key with the token's key ID")


def _put(entries: dict[str, Value], name: str, value: Value, most: int) -> None:
    """Add an entry, and drop the one that was written longest ago if there are too many."""
    entries.pop(name, None)
    entries[name] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
