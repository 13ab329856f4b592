"""From a provider's request to stored events."""
