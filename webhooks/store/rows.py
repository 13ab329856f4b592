"""Records to rows of ``webhooks_events`` and back."""

import json
import zlib
from typing import Any, NamedTuple

import sqlalchemy as sa

from ..model.credentials import storable
from ..model.records import Content, Origin, Outcome, Record, State
from .connection import Connection
from .tables import events, pieces

# Far below MySQL's packet limit, even after a driver has doubled it by escaping.
PIECE_BYTES = 1024 * 1024

#: Every column but the content, which listings do not read.
SUMMARY = [
    *(column for column in events.c if column is not events.c.content),
    events.c.content.is_(None).label("pruned"),
]

#: The columns that :func:`progress` gives, apart from the version.
PROGRESS = (
    "state",
    "attempts",
    "waits",
    "waiting_since",
    "started_at",
    "due_at",
    "origin",
    "handlers",
    "replays",
)

_PIECES = (
    sa.select(pieces.c.content)
    .where(pieces.c.event_key == sa.bindparam("key"))
    .order_by(pieces.c.position)
)


class Fetched(NamedTuple):
    """A whole row. Its content stays compressed until it is needed, because it may be large."""

    row: Any

    @property
    def key(self) -> str:
        return str(self.row.event_key)

    def record(self) -> Record | None:
        """``None`` if its content goes on in other rows."""
        packed = self.row.content
        return None if len(packed or b"") == PIECE_BYTES else to_record(self.row, unpack(packed))


def pack(content: Content | None) -> list[bytes]:
    """The stored form: zlib over the headers' JSON, a newline and the payload's JSON, in pieces."""
    if content is None:
        return []
    packed = zlib.compress(f"{json.dumps(content.headers)}\n{content.payload}".encode(), 1)
    return [packed[start : start + PIECE_BYTES] for start in range(0, len(packed), PIECE_BYTES)]


def all_pieces(connection: Connection, row: Any) -> bytes | None:
    packed: bytes | None = row.content
    if packed is not None and len(packed) == PIECE_BYTES:
        packed += b"".join(
            piece.content for piece in connection.read(_PIECES, {"key": row.event_key})
        )
    return packed


def unpack(packed: bytes | None) -> Content | None:
    if packed is None:
        return None
    inflater = zlib.decompressobj()
    headers, _, payload = inflater.decompress(packed).decode().partition("\n")
    if not inflater.eof:  # it was pruned between the two reads
        return None
    # Release 0.1.0 stored some credentials, such as X-Api-Token.
    return Content(payload, storable(json.loads(headers)))


def progress(record: Record) -> dict[str, Any]:
    """The values of the columns that change as an event is handled."""
    return {
        "state": record.state.value,
        "version": record.version,
        "attempts": record.attempts,
        "waits": record.waits,
        "waiting_since": record.waiting_since,
        "started_at": record.started_at,
        "due_at": record.due_at,
        "origin": record.origin and record.origin.value,
        "handlers": record.handlers,
        "replays": record.replays,
    }


def to_row(record: Record, first_piece: bytes | None) -> dict[str, Any]:
    return {
        "event_key": record.key,
        "source": record.source,
        "tenant": record.tenant,
        "event_id": record.id,
        "type": record.type,
        "digest": record.digest,
        "occurred_at": record.occurred_at,
        "received_at": record.received_at,
        "defect": record.defect,
        "content": first_piece,
        **progress(record),
    }


def origin_of(stored: str | None) -> Origin | None:
    return None if stored is None else Origin(stored)


def to_record(row: Any, content: Content | None = None) -> Record:
    column = row._asdict()
    return Record(
        key=column["event_key"],
        source=column["source"],
        tenant=column["tenant"],
        id=column["event_id"],
        type=column["type"],
        digest=column["digest"],
        occurred_at=column["occurred_at"],
        received_at=column["received_at"],
        state=State(column["state"]),
        defect=column["defect"],
        version=column["version"],
        attempts=column["attempts"],
        origin=origin_of(column["origin"]),
        waits=column["waits"] or 0,
        waiting_since=column["waiting_since"],
        started_at=column["started_at"],
        due_at=column["due_at"],
        handlers={name: Outcome(outcome) for name, outcome in column["handlers"].items()},
        replays=column["replays"],
        content=content,
        pruned=bool(column.get("pruned", content is None)),
    )
