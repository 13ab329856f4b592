"""For providers that give up on an event after a 409, which only means that it is in progress."""

import json
from dataclasses import replace

from .base import Answer


def with_503_for_409(usual: Answer) -> Answer:
    if usual.status != 409:
        return usual
    problem = {**json.loads(usual.body), "status": 503, "title": "Service Unavailable"}
    return replace(usual, status=503, body=json.dumps(problem).encode())
