"""An app that kills itself in the middle of one of ``rekey``'s transactions."""

import os
import signal
from itertools import count

import sqlalchemy as sa

from .shop import Shop

shop = Shop(os.environ["SHOP_URL"], WEBHOOKS_ENCRYPTION_KEYS=os.environ["SHOP_KEYS"])
shop.ledger()
app = shop.app
updates = count(1)


@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *more):
    if statement.startswith("UPDATE webhooks_pieces") and next(updates) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
