"""Running handlers and ``once`` work, and the states that follow."""
