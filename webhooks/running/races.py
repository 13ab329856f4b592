"""Running users' code again when the database has failed its transaction in a race."""

import random
import time

from ..model.records import Outcome
from ..store.connection import Connection
from .failures import causes, outcome_of

_TRIES = 5


def pause_to_try_again(connection: Connection, error: BaseException, tries: int) -> bool:
    """False, at once, unless ``error`` is a deadlock or the like and a try is left."""
    is_a_race = outcome_of(error) is Outcome.FAILED and any(
        map(connection.dialect.lost_a_race, causes(error))
    )
    if not is_a_race or tries >= _TRIES:
        return False
    time.sleep(random.uniform(0, 0.01 * 2**tries))
    return True
