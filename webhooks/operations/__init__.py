"""What the commands and the dashboard do with stored events."""
