"""HTTP in and out: a source's URL, its answers, and idempotent views."""
