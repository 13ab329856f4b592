"""The dashboard and the Prometheus metrics."""
