"""The fields that we read from Stripe's objects, in API version 2026-12-16.endive."""

from datetime import datetime

from pydantic import BaseModel, Field


class CustomerDetails(BaseModel):
    email: str | None


class CheckoutSession(BaseModel):
    mode: str
    customer: str | None
    customer_details: CustomerDetails | None


class Invoice(BaseModel):
    id: str
    number: str | None
    customer: str
    customer_email: str | None
    amount_paid: int
    currency: str
    hosted_invoice_url: str | None


class Price(BaseModel):
    id: str
    lookup_key: str | None


class SubscriptionItem(BaseModel):
    price: Price
    current_period_end: datetime


class SubscriptionItems(BaseModel):
    data: list[SubscriptionItem] = Field(min_length=1)


class Subscription(BaseModel):
    id: str
    customer: str
    status: str
    items: SubscriptionItems
