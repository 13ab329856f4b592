"""Telling a duplicate from a conflict, which has a known ID and other content."""

import json

from ..model.records import UNCOMPARED, Glance, Record
from ..model.redaction import comparable
from ..providers.kit.unsigned_details import UnsignedDetails
from ..running.notify import Notifier
from ..store import events, removal
from ..store.connection import Connection
from .arrivals import Arrival


def keep_if_conflict(
    connection: Connection, notifier: Notifier, arrival: Arrival, seen: Glance
) -> bool:
    if not is_conflict(connection, arrival, seen):
        return False
    return keep_conflict(connection, notifier, arrival, seen.digest)


def keep_conflict(
    connection: Connection, notifier: Notifier, arrival: Arrival, first_digest: str
) -> bool:
    """False if the event has been erased."""
    record = arrival.conflict_record(first_digest)
    events.add(connection, record)
    # `erase` may have come in between, and looked for conflicts before this one was stored.
    latest = events.glances(connection, [arrival.key]).get(arrival.key)
    if latest and latest.erased:
        removal.drop_conflict(connection, record.key)
        return False
    notifier.conflict(connection, arrival.source, record)
    return True


def is_conflict(connection: Connection, arrival: Arrival, seen: Glance | Record) -> bool:
    """Whether ``arrival`` has other content than the event that is stored under its key."""
    if seen.erased or seen.origin in UNCOMPARED or arrival.origin in UNCOMPARED:
        return False
    if seen.digest == arrival.digest:
        return bool(arrival.unsigned_details()) and _has_new_details(connection, arrival)
    return not _provider_sees_no_difference(connection, arrival)


def _has_new_details(connection: Connection, arrival: Arrival) -> bool:
    provider, first = arrival.source.provider, events.load(connection, arrival.key)
    assert isinstance(provider, UnsignedDetails)
    if first is None:
        return False
    if first.content is None:  # pruned, so only the time is left to compare
        return first.occurred_at != arrival.parsed.occurred_at
    payloads = comparable(json.loads(first.content.payload), arrival.parsed.payload)
    stored, arrived = map(provider.unsigned_details, payloads)
    return any(stored.get(name) != value for name, value in arrived.items())


def _provider_sees_no_difference(connection: Connection, arrival: Arrival) -> bool:
    first = events.load(connection, arrival.key)
    if not (first and first.content and first.type == arrival.parsed.type):
        return False
    provider = arrival.source.provider
    return provider.has_equivalent_content(
        *comparable(json.loads(first.content.payload), arrival.parsed.payload)
    )
