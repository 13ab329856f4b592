"""What the toolkit is measured against. Each is an app factory for gunicorn."""

import base64
import hmac
import time

import sqlalchemy as sa
import stripe
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_der_public_key
from flask import Flask, abort, request

from .host import SECRET, Credit, SeenEvent, host


def baseline(url):
    """What a competent user writes by hand: the unique ID and the effect in one transaction."""
    app, db = host(url)

    @app.post("/webhooks/stripe")
    def receive():
        try:
            event = stripe.Webhook.construct_event(
                request.get_data(), request.headers.get("Stripe-Signature", ""), SECRET
            )
        except (ValueError, stripe.SignatureVerificationError):
            abort(400)
        try:
            db.session.add(SeenEvent(id=event.id))
            db.session.flush()
        except sa.exc.IntegrityError:
            db.session.rollback()
            return {"received": [event.id]}
        if event.type == "payment_intent.succeeded":
            payment = event.data.object
            db.session.add(Credit(payment=payment.id, cents=payment.amount))
        db.session.commit()
        return {"received": [event.id]}

    return app


def floor(url):
    """Checks the signature and stores nothing: no Flask receiver can be faster."""
    app = Flask("receiver")

    @app.post("/webhooks/stripe")
    def receive():
        items = dict(item.split("=") for item in request.headers["Stripe-Signature"].split(","))
        message = f"{items['t']}.".encode() + request.get_data()
        expected = hmac.digest(SECRET.encode(), message, "sha256").hex()
        if not hmac.compare_digest(expected, items["v1"]) or time.time() - int(items["t"]) > 300:
            abort(400)
        return ""

    return app


def opens_floor(key):
    """The same for SendGrid."""
    app, public_key = Flask("receiver"), load_der_public_key(base64.b64decode(key))

    @app.post("/webhooks/sendgrid")
    def receive():
        signature = base64.b64decode(request.headers["X-Twilio-Email-Event-Webhook-Signature"])
        stamp = request.headers["X-Twilio-Email-Event-Webhook-Timestamp"]
        public_key.verify(signature, stamp.encode() + request.get_data(), ECDSA(SHA256()))
        return ""

    return app
