import json
import socket
from email import message_from_bytes, policy
from pathlib import Path

import pytest
from aiosmtpd.controller import Controller
from flask_migrate import upgrade

from saas import create_app
from saas.models import db

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def app(tmp_path_factory):
    app = create_app(
        {
            "TESTING": True,
            "SQLALCHEMY_DATABASE_URI": f"sqlite:///{tmp_path_factory.mktemp('db')}/test.db",
            "WEBHOOKS_STRIPE_SECRET": "whsec_test",
            "STRIPE_API_KEY": "rk_test_fake",
        }
    )
    with app.app_context():
        upgrade(str(ROOT / "migrations"))
    # Or each test would make the webhook tables again, inside its own transaction.
    assert app.test_cli_runner().invoke(args="webhooks migrate").exit_code == 0
    return app


@pytest.fixture(autouse=True)
def rollback(app):
    """Runs each test in a transaction that is rolled back, stored events included."""
    with app.app_context():
        engine = db.engine
        with engine.connect() as connection, connection.begin() as transaction:
            db.engines[None] = connection
            yield
            db.session.remove()
            db.engines[None] = engine
            transaction.rollback()


@pytest.fixture
def client(app):
    return app.test_client()


@pytest.fixture
def events():
    """The events of one sign-up, by ID."""
    return {each["id"]: each for each in json.loads((ROOT / "signup.json").read_text())}


@pytest.fixture(autouse=True)
def outbox(app):
    """The messages that a mail server on this machine has received."""
    messages = []

    class Keeper:
        async def handle_DATA(self, server, session, envelope):
            messages.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    app.config.update(MAIL_HOST=host, MAIL_PORT=port)
    server = Controller(Keeper(), hostname=host, port=port)
    server.start()
    yield messages
    server.stop()
