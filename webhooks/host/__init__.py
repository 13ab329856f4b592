"""Fitting into the host app: finding its database, and staying out of its migrations."""
