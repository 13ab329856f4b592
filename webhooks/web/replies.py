"""From what a reply returns to the response that the provider gets."""

from flask import Response, current_app

from ..receiving.arrivals import Arrival
from ..receiving.inbox import Inbox, Receipt
from .stored_responses import Answered, as_stored, is_final, restore


def receive_and_reply(inbox: Inbox, arrival: Arrival) -> tuple[list[Receipt], Response | None]:
    """The response is ``None`` if the event has no committed reply. Raises ``ReplyFailed``."""
    made: dict[bytes, Response] = {}

    def render(returned: object) -> bytes:
        response = current_app.make_response(returned)  # type: ignore[arg-type]
        stored = as_stored(response)
        if not is_final(response):
            raise Answered(response)
        made[stored] = response
        return stored

    receipts, stored = inbox.receive_with_reply(arrival, render)
    return receipts, None if stored is None else made.get(stored) or restore(stored)
