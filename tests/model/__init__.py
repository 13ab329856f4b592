"""Plain data and functions, such as backoff and the hiding of secrets."""
