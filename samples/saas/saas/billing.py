"""What each of Stripe's events does. A handler's writes are committed when it returns."""

from datetime import datetime

from flask import current_app

from webhooks import ConfigurationError, Event, Webhooks
from webhooks.backfill import StripeEvents
from webhooks.providers import Stripe

from . import payloads
from .mail import send_mail
from .models import Account, Payment, Subscription, db


def stripe_api_key() -> str:
    """A function, because there is no app yet when this module is imported."""
    if not (key := current_app.config.get("STRIPE_API_KEY")):
        raise ConfigurationError("Set FLASK_STRIPE_API_KEY to a Stripe key that may read events.")
    return str(key)


hooks = Webhooks(db)
stripe = hooks.source("stripe", Stripe(), backfill=StripeEvents(stripe_api_key))


@stripe.on("checkout.session.completed", model=payloads.CheckoutSession)
def open_account(event: Event[payloads.CheckoutSession]) -> None:
    """The money may still be on its way, so it is the subscription's status that gives access."""
    checkout = event.data
    if checkout.mode == "subscription":
        email = checkout.customer_details.email if checkout.customer_details else None
        db.session.merge(Account(customer=checkout.customer, email=email))


def subscription_order(event: Event[payloads.Subscription]) -> tuple[datetime | None, int]:
    """Stripe's times are whole seconds, and `created` often shares one with the first update."""
    stages = {"customer.subscription.created": 0, "customer.subscription.deleted": 2}
    return event.occurred_at, stages.get(event.type, 1)


# Events come in any order. `latest=` skips one that is older than what we already have.
@stripe.on(
    "customer.subscription.*",
    model=payloads.Subscription,
    latest=lambda event: event.data.id,
    order=subscription_order,
)
def follow_subscription(event: Event[payloads.Subscription]) -> None:
    subscription, item = event.data, event.data.items.data[0]
    db.session.merge(
        Subscription(
            id=subscription.id,
            customer=subscription.customer,
            status=subscription.status,
            plan=item.price.lookup_key or item.price.id,
            period_end=item.current_period_end.date(),
        )
    )


# Stripe now and then sends two events for one change. `once=` takes the first for each invoice.
@stripe.on("invoice.paid", model=payloads.Invoice, once=lambda event: event.data.id)
def record_payment(event: Event[payloads.Invoice]) -> None:
    invoice = event.data
    db.session.add(
        Payment(
            invoice=invoice.id,
            customer=invoice.customer,
            amount=invoice.amount_paid,
            currency=invoice.currency,
        )
    )


# A handler of its own, so that the payment is recorded while the mail server is down.
@stripe.on("invoice.paid", model=payloads.Invoice, once=lambda event: event.data.id)
def send_receipt(event: Event[payloads.Invoice]) -> None:
    invoice = event.data
    if invoice.customer_email and invoice.amount_paid > 0:  # a trial begins with a free invoice
        send_mail(
            to=invoice.customer_email,
            subject=f"Your receipt for invoice {invoice.number or invoice.id}",
            body=f"Thank you for your payment.\n\n{invoice.hosted_invoice_url or ''}",
        )
