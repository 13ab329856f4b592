"""The host apps, servers and databases that tests share."""
