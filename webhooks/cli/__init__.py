"""The ``flask webhooks`` commands."""

from collections.abc import Callable

import click

from ..runtime import Runtime
from . import browse, replay, upkeep
from .command import bind

_COMMANDS = [browse.list_events, browse.show, replay.replay, upkeep.migrate]


def add_commands(group: click.Group, runtime: Callable[[], Runtime]) -> None:
    group.help = "Inspect, replay and look after received webhooks."
    for command in _COMMANDS:
        group.add_command(bind(command, runtime))
