"""The ``flask webhooks`` commands: their options, output and exit codes."""
