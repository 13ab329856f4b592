"""Fitting into a host app: its set-up, its database and its migrations."""
