"""Each provider's signatures and events, and the suite that all providers pass."""
