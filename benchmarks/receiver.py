"""The toolkit's app, apart from its rivals so that they run without it loaded."""

from webhooks import Webhooks
from webhooks.backfill import StripeEvents
from webhooks.dashboard import Dashboard
from webhooks.providers import GoCardless, Stripe

from .host import SECRET, Credit, host

# Every process of the server needs the same key.
ENCRYPTION_KEY = "A" * 43 + "="


def toolkit(url, defer=False, encrypted=False):
    app, db = host(url)
    if encrypted:
        app.config["WEBHOOKS_ENCRYPTION_KEYS"] = [ENCRYPTION_KEY]
    hooks = Webhooks(db)
    list_url = app.config.get("STRIPE_LIST_URL")
    backfill = StripeEvents("sk_benchmark", url=list_url) if list_url else None
    payments = hooks.source("stripe", Stripe(), secret=SECRET, defer=defer, backfill=backfill)

    @payments.on("payment_intent.succeeded")
    def credit(event):
        db.session.add(Credit(payment=event.data["id"], cents=event.data["amount"]))

    @hooks.source("batches", GoCardless(), secret=SECRET, defer=defer).on("*")
    def credit_part(event):
        db.session.add(Credit(payment=event.id, cents=1))

    app.register_blueprint(hooks, url_prefix="/webhooks")
    app.register_blueprint(Dashboard(hooks, authorize=lambda: True), url_prefix="/dashboard")
    return app
