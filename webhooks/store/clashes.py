"""Telling our tables from tables of the app's that have the same names."""

from collections.abc import Sequence

import sqlalchemy as sa

from ..errors import ConfigurationError
from . import tables


def clash(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"The app has a table of its own named {name!r}, and the webhook inbox needs that name. "
        "Rename the app's table, or give the webhook tables another schema or database."
    )


def is_ours(table: sa.Table) -> bool:
    """Whether a model or a reflected table describes a table of ours, or some of its columns."""
    ours = tables.metadata.tables.get(table.name)
    if ours is None:
        return False
    columns = [column.name for column in table.columns]
    is_part = ours.columns[0].name in columns and set(columns) <= set(ours.columns.keys())
    return is_part or _begins_like(ours, columns)


def refuse_declared(metadata: sa.MetaData, schema: str | None) -> None:
    """If we made our table first, the app's ``create_all()`` would skip its own in silence."""
    for table in metadata.tables.values():
        shares_a_name = table.name in tables.metadata.tables and table.schema in (None, schema)
        if shares_a_name and not is_ours(table):
            raise clash(table.name)


def refuse_stored(connection: sa.Connection, schema: str | None) -> None:
    """Raise if a stored table has one of our names, but not our columns.

    The revision cannot decide, because a killed MySQL migration leaves our tables without one.
    """
    ours = tables.metadata.tables
    found = sa.inspect(connection).get_multi_columns(schema, filter_names=list(ours))
    for (_, name), columns in found.items():
        if not _begins_like(ours[name], [column["name"] for column in columns]):
            raise clash(name)


def _begins_like(ours: sa.Table, columns: Sequence[str]) -> bool:
    # Revisions only append columns, so the first few are the same in every release.
    first = ours.columns.keys()[:3]
    return list(columns[: len(first)]) == first
