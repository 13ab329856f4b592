"""The few statements of a delivery, compiled once by SQLAlchemy Core and run on a kept cursor.

For statements this small, ``Connection.execute`` and a new cursor cost more than the database.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from .private import echoes, raise_wrapped


class Executed(NamedTuple):
    rows: Sequence[Sequence[Any]]
    rowcount: int


class _Compiled:
    def __init__(self, statement: Any, dialect: sa.Dialect, names: tuple[str, ...]) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=list(names))
        self.sql, self.positional = compiled.string, compiled.positional
        self.inputs = [
            (name, compiled.binds[name].type.dialect_impl(dialect).bind_processor(dialect))
            for name in compiled.positiontup or compiled.params
        ]
        self.outputs = [
            column.type.dialect_impl(dialect).result_processor(dialect, None)
            for column in statement.exported_columns
        ]


_compiled = lru_cache(maxsize=256)(_Compiled)


def run(connection: sa.Connection, statement: sa.Executable, values: Mapping[str, Any]) -> Executed:
    """As ``connection.execute``, for a statement whose parameters are all in ``values``."""
    if _is_watched(connection):
        result = connection.execute(statement, values)
        return Executed(result.all() if result.returns_rows else (), result.rowcount)
    compiled = _compiled(statement, connection.dialect, tuple(values))
    given = [
        convert(values[name]) if convert else values[name] for name, convert in compiled.inputs
    ]
    parameters: Any = given
    if not compiled.positional:
        parameters = {name: it for (name, _), it in zip(compiled.inputs, given, strict=True)}
    if not connection.in_transaction():
        connection.begin()
    cursor = None
    try:
        # `info` is emptied when the connection is replaced.
        cursor = connection.info.get(compiled)
        if cursor is None:
            cursor = connection.info[compiled] = connection.connection.cursor()
        cursor.execute(compiled.sql, parameters)
        rows = cursor.fetchall() if compiled.outputs else ()
    except BaseException as error:
        raise_wrapped(connection, error, compiled.sql)
    outputs = compiled.outputs
    return Executed(
        [[f(it) if f else it for f, it in zip(outputs, row, strict=True)] for row in rows],
        cursor.rowcount,
    )


def _is_watched(connection: sa.Connection) -> bool:
    """Whether the statement must go through ``Connection.execute``.

    Tracing, ``echo`` and a schema map do not work on our kept cursor.
    """
    events = connection.dispatch
    return bool(
        events.before_cursor_execute
        or len(events.before_execute) > 1  # one is ours
        or echoes(connection)
        or connection.get_execution_options().get("schema_translate_map")
    )
