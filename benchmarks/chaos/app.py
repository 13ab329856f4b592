"""The app that is run. By the seed, its handlers fail and now and then kill their process."""

import logging
import os
import random
import signal
import time
import uuid

import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import DeclarativeBase, Session

from tests.support.shop import SECRET
from webhooks import Retry, Webhooks
from webhooks.providers import Stripe
from webhooks.receiving import arrivals
from webhooks.store.dialects import Standing, driver
from webhooks.store.guard import Guard
from webhooks.store.transaction import current_transaction

HANDLERS = ("credit", "notify")


class Model(DeclarativeBase):
    pass


class Effect(Model):
    """Nothing here is unique: only the toolkit can keep a second row out."""

    __tablename__ = "effects"
    id = sa.Column(sa.Integer, primary_key=True)
    event = sa.Column(sa.String(64))
    handler = sa.Column(sa.String(16))
    #: What an acknowledgement vouches for was done by then: the storing, or inline the handler.
    settled_at = sa.Column(sa.Double)


def break_deduplication():
    arrivals.event_key = lambda *identity: uuid.uuid4().hex * 2


def break_transaction():
    Guard.check = lambda self: Standing.OPEN  # or it would refuse what follows

    @sa.event.listens_for(Session, "after_commit")
    def commit_for_real(session):
        if ours := current_transaction():
            driver(ours.connection.core).commit()


BREAKAGES = {"deduplication": break_deduplication, "transaction": break_transaction}


def create(url, seed, breakage=None):
    if breakage:
        BREAKAGES[breakage]()
    logging.getLogger("webhooks").disabled = True
    app = Flask("chaos")
    app.config.update(
        SQLALCHEMY_DATABASE_URI=url,
        WEBHOOKS_MAX_ATTEMPTS=1000,
        WEBHOOKS_RETRY_BASE=0.05,
        WEBHOOKS_RETRY_CAP=1,
    )
    if url.endswith("/pooled"):
        app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"connect_args": {"prepare_threshold": None}}
    db = SQLAlchemy(app)
    hooks = Webhooks(db)

    def write(event, handler):
        at = time.time() if event.source == "inline" else event.received_at.timestamp()
        db.session.add(Effect(event=event.id, handler=handler, settled_at=at))

    def misbehave(event, handler):
        luck = random.Random(f"{seed} {event.key} {handler} {event.attempt}").random()
        if luck < 0.001:
            os.kill(os.getpid(), signal.SIGKILL)
        elif luck < 0.002:
            hooks.after_commit(lambda: os.kill(os.getpid(), signal.SIGKILL))
        elif luck < 0.06:
            raise RuntimeError("on purpose")
        elif luck < 0.08:
            raise Retry(after=0)
        elif luck < 0.2:
            time.sleep(0.005)

    def credit(event):
        write(event, "credit")
        db.session.commit()
        misbehave(event, "credit")

    def notify(event):
        write(event, "notify")
        misbehave(event, "notify")

    for name in ("inline", "deferred"):
        source = hooks.source(name, Stripe(), secret=SECRET, defer=name == "deferred")
        source.on("*")(credit)
        source.on("*")(notify)
    app.register_blueprint(hooks, url_prefix="/webhooks")
    app.add_url_rule("/pid", "pid", lambda: str(os.getpid()))
    return app
