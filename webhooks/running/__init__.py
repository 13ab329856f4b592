"""Running an event's handlers, and work that happens once for a key."""
