"""A small shop: each Stripe payment credits its ledger exactly once."""

import os
from typing import Any

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.types import BigInteger, String

from webhooks import Event, Webhooks
from webhooks.providers import Stripe


class Model(DeclarativeBase):
    pass


class Credit(Model):
    __tablename__ = "credits"

    id: Mapped[int] = mapped_column(primary_key=True)
    payment: Mapped[str] = mapped_column(String(255))
    cents: Mapped[int] = mapped_column(BigInteger)


app = Flask(__name__)
app.config.update(
    SQLALCHEMY_DATABASE_URI=os.environ.get("DATABASE_URL", "sqlite:///shop.db"),
    # Anyone can sign with the demo secret: set your own before you serve beyond this machine.
    WEBHOOKS_STRIPE_SECRET=os.environ.get("WEBHOOKS_STRIPE_SECRET", "whsec_demo"),
)

db = SQLAlchemy(app, model_class=Model)
hooks = Webhooks(db)
payments = hooks.source("stripe", Stripe())


@payments.on("payment_intent.succeeded")
def credit(event: Event) -> None:
    db.session.add(Credit(payment=event.data["id"], cents=event.data["amount"]))


@app.get("/ledger")
def ledger() -> dict[str, Any]:
    credits = db.session.scalars(db.select(Credit).order_by(Credit.id)).all()
    return {
        "credits": [{"payment": each.payment, "cents": each.cents} for each in credits],
        "total_cents": sum(each.cents for each in credits),
    }


app.register_blueprint(hooks, url_prefix="/webhooks")

with app.app_context():
    db.create_all()
    db.engine.dispose()  # under `gunicorn --preload`, workers must not share this connection
