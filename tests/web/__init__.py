"""HTTP: the answers at a source's URL, and idempotent views."""
