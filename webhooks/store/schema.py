"""Creating and upgrading our tables, and keeping a host's Alembic away from them."""

import io
import threading
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from . import tables

#: Revisions are numbered, so that a process can tell a newer one that it has never seen.
HEAD = "0001"

# Alembic's `op` is one global proxy.
_alembic_in_use = threading.Lock()


def schema_of(bind: sa.Engine | sa.Connection) -> str | None:
    """Where a ``schema_translate_map`` puts our tables. Reflection and Alembic must be told."""
    schema: str | None = (bind.get_execution_options().get("schema_translate_map") or {}).get(None)
    return schema


def revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(tables.version.name, schema_of(connection)):
        return None
    found: str | None = connection.scalar(sa.select(tables.version.c.version_num))
    return found


def is_current(found: str | None) -> bool:
    return found is not None and found >= HEAD


def upgrade(connection: sa.Connection) -> None:
    """The caller holds the schema lock, and commits."""
    if not is_current(revision(connection)):
        _run_revisions({}, connection=connection, version_table_schema=schema_of(connection))


def upgrade_script(url: sa.URL, start: str | None) -> str:
    """The SQL that takes a database from revision ``start`` to this release's."""
    script = io.StringIO()
    if not is_current(start):
        _run_revisions({"as_sql": True, "starting_rev": start}, url=url, output_buffer=script)
    return script.getvalue()


def _run_revisions(mode: dict[str, Any], **target: Any) -> None:
    # Imported late: Alembic is slow to load, and most processes find the tables up to date.
    from alembic.config import Config
    from alembic.runtime.environment import EnvironmentContext
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(Path(__file__).with_name("migrations"))

    def steps(current: Any, context: Any) -> Any:
        return scripts._upgrade_revs(HEAD, current)

    with _alembic_in_use, EnvironmentContext(Config(), scripts, fn=steps, **mode) as environment:
        environment.configure(version_table=tables.version.name, **target)
        environment.run_migrations()


def include_object(
    object: Any, name: str | None, type_: str, reflected: bool, compare_to: Any
) -> bool:
    """For Alembic's ``include_object`` option: leaves this package's tables alone."""
    table = object if type_ == "table" else getattr(object, "table", None)
    return getattr(table, "name", name) not in tables.metadata.tables


@cache
def hide_from_autogenerate() -> None:
    """Without this, a host's ``flask db migrate`` would propose to drop our tables."""
    from alembic.autogenerate import comparators
    from alembic.util import DispatchPriority, PriorityDispatchResult

    @comparators.dispatch_for("autogenerate", priority=DispatchPriority.FIRST)
    def add_filter(context: Any, operations: Any) -> PriorityDispatchResult:
        hosts_filter = context.run_object_filters
        context.run_object_filters = lambda *each: include_object(*each) and hosts_filter(*each)
        return PriorityDispatchResult.CONTINUE
