"""Failures grouped by their cause: the exception's type, and where it was raised.

The place is read from the stored traceback, so failures that an earlier release recorded, or that
are under different encryption keys, fall into the same groups.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from ..model.records import Failure
from ..store import counts
from ..store.connection import Connection

_FRAME = re.compile(r'(?P<path>.*)", line (?P<line>\d+), in (?P<function>.*)')
_LIBRARY = re.compile(r"(site|dist)-packages[/\\]|[/\\]lib[/\\]python[\d.]+t?[/\\]|^<")
_MOST_MESSAGES = 3


class Cause(NamedTuple):
    """What a group of failures has in common."""

    source: str
    handler: str
    #: Of the exception's type and the place.
    digest: str


class Message(NamedTuple):
    error: str
    events: int
    #: The key of the event that failed with it last.
    key: str


class Group(NamedTuple):
    cause: Cause
    place: str
    events: int
    last_failed_at: datetime
    #: The commonest.
    messages: list[Message]


def cause_of(source: str, failure: Failure) -> Cause:
    return _cause(source, failure.handler, *_origin(failure))


def groups(connection: Connection, source: str, cap: int) -> list[Group]:
    """Among the newest ``cap`` failed and the newest ``cap`` dead events."""
    members = defaultdict(list)
    for key, failure in counts.newest_failures(connection, source, cap):
        members[failure.handler, *_origin(failure)].append((failure.failed_at, key, failure.error))
    return [
        Group(_cause(source, handler, kind, place), place, len(its), max(its)[0], _commonest(its))
        for (handler, kind, place), its in members.items()
    ]


def keys_failing_with(connection: Connection, cause: Cause, cap: int) -> list[str]:
    """Oldest failure first, so an event that is replayed and fails again goes to the back."""
    found = sorted(
        (failure.failed_at, key)
        for key, failure in counts.newest_failures(connection, cause.source, cap, cause.handler)
        if cause_of(cause.source, failure) == cause
    )
    # An event that dies while the failures are read is found twice.
    return list(dict.fromkeys(key for _, key in found))


def _cause(source: str, handler: str, kind: str, place: str) -> Cause:
    digest = hashlib.sha256(ascii((kind, place)).encode()).hexdigest()
    return Cause(source, handler, digest[:32])


def _origin(failure: Failure) -> tuple[str, str]:
    return failure.error.partition(":")[0], _place(failure.traceback)


def _place(traceback: str) -> str:
    """The innermost line of the app's code, since a library raises from one line for all callers.

    Without the directory, which may differ from host to host.
    """
    chosen = None
    for text in reversed(traceback.split('  File "')[1:]):
        if frame := _FRAME.match(text):
            if not _LIBRARY.search(frame["path"]):
                chosen = frame
                break
            chosen = chosen or frame  # the app itself may be installed as a package
    if chosen is None:
        return ""
    name = chosen["path"].replace("\\", "/").rpartition("/")[2]
    return f"{name}:{chosen['line']} in {chosen['function']}"


def _commonest(members: Iterable[tuple[datetime, str, str]]) -> list[Message]:
    newest_first = sorted(members, reverse=True)
    key_of = {error: key for _, key, error in reversed(newest_first)}
    numbers = Counter(error for *_, error in newest_first)
    return [Message(error, n, key_of[error]) for error, n in numbers.most_common(_MOST_MESSAGES)]
