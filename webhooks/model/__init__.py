"""Plain data and functions, which know nothing of Flask or SQL."""
