"""An app for real workers. Its provider's list is a file, and it can be told to die."""

import json
import os
import signal
from pathlib import Path

from webhooks.signals import event_received

from .shop import Shop

shop = Shop(os.environ["SHOP_URL"], WEBHOOKS_BACKFILL_EVERY=1)
listed = Path(os.environ["SHOP_MARKS"], "listed.json")
shop.ledger(backfill=lambda since, until: json.loads(listed.read_text()))
app = shop.app


@event_received.connect
def die_if_told_to(sender, event, **more):
    if event.id == os.environ.get("SHOP_DIE_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
