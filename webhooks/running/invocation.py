"""Calling one handler inside its transaction, unless its ``once`` or ``latest`` key says no."""

from dataclasses import replace
from datetime import datetime, timedelta

from ..model.handlers import KeyOfEvent, require_finished
from ..model.records import KeyKind, Outcome, Record
from ..store.transaction import Transaction
from .failures import MissingHandler
from .once import Key, key_text
from .source import Source


def invoke(
    transaction: Transaction,
    source: Source,
    record: Record,
    name: str,
    *,
    keep_keys: timedelta,
    force: bool,
) -> Outcome:
    handler = source.handlers.by_name.get(name)
    if handler is None:
        raise MissingHandler(
            f"this process has no handler named {name!r}. Import its module, or keep the old "
            "name with name=; if it is gone for good, discard the event."
        )
    event, connection, owner = (
        source.event(record),
        transaction.connection,
        (record.source, record.tenant),
    )

    def key_from(function: KeyOfEvent | None, option: str) -> str | None:
        value = function(event) if function else None
        return None if value is None else key_text(value, f"The {option}= key")

    resource, intent = key_from(handler.latest, "latest"), key_from(handler.once, "once")
    if transaction.session.in_transaction():
        # End the key functions' savepoint, or the handler's rollback() would undo the keys.
        transaction.session.commit()
    if resource is not None:
        latest = Key(KeyKind.LATEST, (*owner, resource), keep_keys)
        stored = latest.hold(connection)
        newest = datetime.fromisoformat(stored.decode()) if stored else None
        if newest and event.occurred_at and event.occurred_at < newest:
            return Outcome.STALE
        newest = event.occurred_at or newest
        latest.keep(connection, newest.isoformat().encode() if newest else b"")
    if intent is not None:
        once = Key(KeyKind.INTENT, (*owner, name, intent), keep_keys)
        if once.hold(connection) is not None and not force:
            return Outcome.REPEAT
        once.keep(connection, record.key.encode())
        event = replace(event, _intent=intent)
    require_finished(handler.function(event), f"handler {name!r}")
    return Outcome.SUCCEEDED
