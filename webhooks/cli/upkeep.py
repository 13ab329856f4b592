"""``migrate``."""

import click

from ..runtime import Runtime
from ..store import schema
from ..store.database import DATABASE_ERRORS
from . import terminal
from .command import examples


@click.command(epilog=examples("migrate", "migrate --sql > upgrade.sql"))
@click.option("--sql", is_flag=True, help="Print the SQL and change nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the revisions as JSON.")
def migrate(runtime: Runtime, sql: bool, as_json: bool) -> None:
    """Create or upgrade the webhook tables."""
    database = runtime.database
    if sql:
        try:
            before = database.revision()
        except DATABASE_ERRORS:
            terminal.note("The database did not answer, so this SQL is for an empty one.")
            before = None
        print(schema.upgrade_script(database.engine.url, before) or "-- Up to date.")
        return
    before = database.revision()
    database.migrate()
    after = database.revision()
    if as_json:
        terminal.print_json({"from": before, "to": after})
    elif before == after:
        print(f"The webhook tables are up to date (revision {after}).")
    else:
        print(f"The webhook tables are now at revision {after}.")
