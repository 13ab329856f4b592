"""The service's own `flask` commands."""

import click
from flask.cli import with_appcontext
from sqlalchemy import select

from .models import Account, Payment, Subscription, db


@click.command("accounts")
@with_appcontext
def list_accounts() -> None:
    """List each account with its subscriptions and payments."""
    for account in db.session.scalars(select(Account).order_by(Account.email)).all():
        click.echo(f"{account.customer} {account.email}")
        for it in db.session.scalars(select(Subscription).filter_by(customer=account.customer)):
            click.echo(f"  {it.plan}: {it.status}, period ends {it.period_end}")
        for paid in db.session.scalars(select(Payment).filter_by(customer=account.customer)):
            click.echo(f"  {paid.invoice}: paid {paid.amount} {paid.currency}")
