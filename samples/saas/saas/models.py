"""The service's tables.

Each row names its Stripe customer without a foreign key, because a subscription's or an invoice's
event may arrive before the checkout's that opens the account.
"""

from datetime import date

from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import BigInteger, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, registry


class Model(DeclarativeBase):
    registry = registry(type_annotation_map={str: String(255), int: BigInteger})


db = SQLAlchemy(model_class=Model)


class Account(Model):
    __tablename__ = "accounts"

    customer: Mapped[str] = mapped_column(primary_key=True)
    email: Mapped[str | None]


class Subscription(Model):
    __tablename__ = "subscriptions"

    id: Mapped[str] = mapped_column(primary_key=True)
    customer: Mapped[str] = mapped_column(index=True)
    status: Mapped[str]
    plan: Mapped[str]
    period_end: Mapped[date]


class Payment(Model):
    __tablename__ = "payments"

    invoice: Mapped[str] = mapped_column(primary_key=True)
    customer: Mapped[str] = mapped_column(index=True)
    amount: Mapped[int]  # in the currency's smallest unit
    currency: Mapped[str]
