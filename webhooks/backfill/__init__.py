"""Clients for the providers' lists of past events, to pass as a source's ``backfill=``."""

from .app_store import AppStoreNotifications
from .chargebee import ChargebeeEvents
from .github import GitHubDeliveries
from .gocardless import GoCardlessEvents
from .paddle import PaddleNotifications
from .paypal import PayPalEvents
from .square import SquareEvents
from .stripe import StripeEvents

__all__ = [
    "AppStoreNotifications",
    "ChargebeeEvents",
    "GitHubDeliveries",
    "GoCardlessEvents",
    "PaddleNotifications",
    "PayPalEvents",
    "SquareEvents",
    "StripeEvents",
]
