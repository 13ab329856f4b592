"""The ``flask webhooks`` commands."""

from collections.abc import Callable

import click

from ..runtime import Runtime
from . import browse, monitor, replay, send, upkeep, work
from .command import bind

_COMMANDS = [
    browse.list_events,
    browse.show,
    replay.replay,
    replay.export,
    send.send,
    work.work,
    upkeep.prune,
    upkeep.discard,
    monitor.status,
    monitor.check,
    upkeep.migrate,
]


def add_commands(group: click.Group, runtime: Callable[[], Runtime]) -> None:
    group.help = "Inspect, replay and look after received webhooks."
    for command in _COMMANDS:
        group.add_command(bind(command, runtime))
