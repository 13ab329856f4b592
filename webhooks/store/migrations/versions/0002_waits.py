"""Count the attempts that only waited apart from those that failed."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    add_column(sa.Column("waits", sa.Integer))
    add_column(sa.Column("waiting_since", sa.BigInteger))


def add_column(column: sa.Column[int]) -> None:
    # MySQL commits each DDL statement, so this can resume a run that was killed halfway.
    context, table = op.get_context(), "webhooks_events"
    schema = context.version_table_schema
    found = [] if context.as_sql else sa.inspect(op.get_bind()).get_columns(table, schema)
    if column.name not in [each["name"] for each in found]:
        op.add_column(table, column, schema=schema)
