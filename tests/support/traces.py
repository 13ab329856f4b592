"""Looking for text in a database as someone with a copy of it would, without the package."""

import zlib
from collections import defaultdict
from contextlib import suppress

import sqlalchemy as sa


def traces(url, text):
    """The columns of our tables that hold ``text``, as a set of ``"table.column"``.

    Use ASCII letters, digits and hyphens, which no escaping changes. Case is ignored.
    """
    wanted = text.lower().encode()
    return {place for place, value in stored_values(url) if wanted in value.lower()}


def stored_values(url):
    """``("table.column", bytes)`` for every value, as it is stored and also decompressed."""
    tables = _rows_by_table(url)
    for table, rows in tables.items():
        for row in rows:
            for column, value in row.items():
                for form in _forms(_as_bytes(value)):
                    yield f"{table}.{column}", form
    # A later piece can be decompressed only after those before it.
    later = defaultdict(bytes)
    for row in sorted(tables.get("webhooks_pieces", ()), key=lambda each: each["position"]):
        later[bytes(row["event_key"])] += bytes(row["content"])
    for row in tables.get("webhooks_events", ()):
        if rest := later.pop(bytes(row["event_key"]), None):
            for form in _forms(_as_bytes(row["content"]) + rest):
                yield "webhooks_pieces.content", form
    assert not later, "Some pieces belong to no event."


def _rows_by_table(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return {
            table: connection.exec_driver_sql(f"SELECT * FROM {table}").mappings().all()
            for table in sa.inspect(connection).get_table_names()
            if table.startswith("webhooks_")
        }


def _as_bytes(value):
    if isinstance(value, bytes | memoryview):
        return bytes(value)
    return b"" if value is None else str(value).encode()


def _forms(value):
    yield value
    # A short header may come before the compressed part.
    for start in range(min(len(value), 64)):
        if value[start] == 0x78:
            with suppress(zlib.error):
                yield zlib.decompressobj().decompress(value[start:])
