"""Giving an event from a file the tenant that its delivery would get, so that it runs once."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import NotAnEvent
from ..model.events import Headers, event_key
from ..model.records import Selection
from ..receiving.arrivals import Arrival, tenant_of
from ..running.source import SourceConfig
from ..store import search
from ..store.database import Database


class _WatchedHeaders(Headers):
    """Remembers which headers were asked for in vain."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        super().__init__(headers)
        self.missed: list[str] = []

    def __getitem__(self, name: str) -> str:
        try:
            return super().__getitem__(name)
        except KeyError:
            self.missed.append(name)
            raise


def url_tenant(source: SourceConfig, given: str | None) -> str | None:
    """The tenant of a source that has one in its URL."""
    if not callable(source.secret):
        return None
    if not source.secrets(given):
        raise NotAnEvent(f"source {source.name!r} needs a --tenant that it has a secret for")
    return given


def settle_tenant(
    database: Database, arrival: Arrival, given: str | None, *, has_headers: bool
) -> None:
    """Finds the tenant of an event that has none, or raises :class:`NotAnEvent`.

    ``given`` is ``--tenant``. ``has_headers`` says that the headers are those of a real request.
    """
    source, function = arrival.source, arrival.source.tenant
    has_tenants = function or callable(source.secret)
    if not has_tenants or arrival.tenant is not None or arrival.defect or arrival.pruned:
        return
    namesakes = Selection(sources=(source.name,), ids=(arrival.parsed.id,))
    stored_for = [record.tenant for record in search.find(database, namesakes)]
    if None in stored_for:
        return  # under any other key it would run again
    tenant = url_tenant(source, given)
    if function and tenant is None:
        watched = _WatchedHeaders(arrival.headers())
        tenant = tenant_of(arrival, lambda event: function(replace(event, headers=watched)))
        if tenant is None and not has_headers:
            tenant = given if watched.missed else None
            if tenant is None and stored_for:
                raise NotAnEvent(f"it names no tenant, but its ID is stored for {stored_for[0]!r}")
            if tenant is None and watched.missed:
                raise NotAnEvent(
                    f"its tenant is in the {watched.missed[0]} header, which the file lacks; "
                    "give it with --tenant"
                )
    arrival.tenant, arrival.key = tenant, event_key(source.name, tenant, arrival.parsed.id)
