"""Reading a vendor's list, page by page, within a window of time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl

from ..providers.kit.payloads import dig, moment
from .api import Api, Reply

Query = Mapping[str, Any]


@dataclass(frozen=True)
class Window:
    since: datetime
    until: datetime

    def __contains__(self, at: datetime) -> bool:
        # Some lists give whole seconds, so an event of the first second may seem to precede it.
        return self.since.replace(microsecond=0) <= at <= self.until

    def bounds(self) -> tuple[str, str]:
        """In RFC 3339 and a second wider, since not every vendor says that it includes the ends."""
        second = timedelta(seconds=1)
        return _rfc_3339(self.since - second), _rfc_3339(self.until + second)


def pages(
    api: Api,
    path: str,
    query: Query,
    following: Callable[[Reply], Query | None],
    method: str = "GET",
) -> Iterator[Any]:
    """The body of each page. ``following`` gives the next page's query, or ``None`` at the end."""
    asked: set[int] = set()
    upcoming: Query | None = query
    while upcoming is not None:
        if (fingerprint := hash(repr(upcoming))) in asked:
            raise api.failure("its pages go round in a circle.")
        asked.add(fingerprint)
        reply = api.request(method, path, **{"params" if method == "GET" else "json": upcoming})
        yield reply.body
        upcoming = following(reply)


def query_of(link: object) -> Query | None:
    """All that is taken from a next-page link, so that a link never chooses the host."""
    return dict(parse_qsl(str(link).partition("?")[2])) if link else None


def timed(api: Api, items: object, time_field: str) -> Iterator[tuple[dict[str, Any], datetime]]:
    """A page's items with their times. A page of another shape must not pass for an empty one."""
    if not isinstance(items, list):
        raise api.failure("the answer holds no list of events.")
    for item in items:
        if not (at := moment(dig(item, time_field))):
            raise api.failure(f"a listed event has no time in {time_field!r}.")
        yield item, at


def _rfc_3339(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
