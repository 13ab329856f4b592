"""Clients for the providers' lists of past events, to pass as a source's ``backfill=``."""
