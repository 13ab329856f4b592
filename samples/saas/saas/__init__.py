"""A subscription service whose accounts, plans and payments follow Stripe's events."""

from typing import Any

from flask import Flask
from flask_migrate import Migrate

from .billing import hooks
from .commands import list_accounts
from .models import db


def create_app(config: dict[str, Any] | None = None) -> Flask:
    app = Flask(__name__)
    app.config.update(
        SQLALCHEMY_DATABASE_URI="sqlite:///saas.db",
        MAIL_HOST="127.0.0.1",
        MAIL_PORT=8025,
        MAIL_SENDER="billing@example.com",
    )
    app.config.from_prefixed_env()  # the secrets have no defaults
    app.config.update(config or {})

    db.init_app(app)
    Migrate(app, db)
    app.register_blueprint(hooks, url_prefix="/webhooks")
    app.cli.add_command(list_accounts)
    return app
