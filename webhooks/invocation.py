"""Calling one handler, inside its transaction."""

import inspect

from .channel import Channel
from .failures import MissingHandler
from .records import Outcome, Record
from .store.transaction import Transaction


def invoke(transaction: Transaction, channel: Channel, record: Record, name: str) -> Outcome:
    handler = channel.handlers.by_name.get(name)
    if handler is None:
        raise MissingHandler(
            f"this process has no handler named {name!r}. Import its module, or keep the old "
            "name with name=; if it is gone for good, discard the event."
        )
    require_finished(handler.function(channel.event(record)), f"handler {name!r}")
    transaction.keep_session()
    return Outcome.SUCCEEDED


def require_finished(returned: object, who: str) -> None:
    """Refuse a coroutine or a generator, whose work would be recorded and never done."""
    if inspect.iscoroutine(returned):
        returned.close()
    if (
        inspect.isawaitable(returned)
        or inspect.isgenerator(returned)
        or inspect.isasyncgen(returned)
    ):
        raise TypeError(f"{who} returned an awaitable or a generator, whose work has not run")
