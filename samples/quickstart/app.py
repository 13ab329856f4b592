import os

from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from webhooks import Webhooks
from webhooks.providers import Stripe

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///app.db"
app.config["WEBHOOKS_STRIPE_SECRET"] = os.environ.get("WEBHOOKS_STRIPE_SECRET", "whsec_demo")
db = SQLAlchemy(app)


class Credit(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    payment = db.Column(db.String(255))
    cents = db.Column(db.Integer)


hooks = Webhooks(db)
payments = hooks.source("stripe", Stripe())


@payments.on("payment_intent.succeeded")
def credit(event):
    db.session.add(Credit(payment=event.data["id"], cents=event.data["amount"]))


@app.get("/balance")
def balance():
    return {"cents": db.session.scalar(db.select(db.func.sum(Credit.cents))) or 0}


app.register_blueprint(hooks, url_prefix="/webhooks")

with app.app_context():
    db.create_all()
