"""Turning a verified delivery into stored events, once each."""
