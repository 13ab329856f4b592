"""Runs the service's migrations. The `webhooks_*` tables have their own, and are left out."""

from logging.config import fileConfig

from alembic import context
from flask import current_app

from saas.models import db

fileConfig(str(context.config.config_file_name), disable_existing_loggers=False)
options = {"target_metadata": db.metadata, **current_app.extensions["migrate"].configure_args}

if context.is_offline_mode():
    context.configure(url=db.engine.url, literal_binds=True, **options)
    with context.begin_transaction():
        context.run_migrations()
else:
    with db.engine.connect() as connection:
        context.configure(connection=connection, **options)
        with context.begin_transaction():
            context.run_migrations()
