"""Blueprints for looking at what has arrived: a dashboard, and Prometheus metrics."""

from .metrics import Metrics
from .pages import Dashboard

__all__ = ["Dashboard", "Metrics"]
