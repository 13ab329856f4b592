"""The ways to run work once. Each reports an attempt in the same words.

``work`` is a function of the key. ``attempt`` returns DONE, BUSY or FAILED.
"""

import logging

from flask import request

from webhooks import InProgress

DONE, BUSY, FAILED = "done", "busy", "failed"
_OUTCOMES = {200: DONE, 409: BUSY, 500: FAILED, 503: FAILED}


class Handler:
    def __init__(self, shop, work):
        self.shop = shop
        shop.source().on("*", name="work")(lambda event: work(event.id))

    def attempt(self, key="a"):
        return _OUTCOMES[self.shop.deliver(id=key).status_code]


class WindowedHandler(Handler):
    """Its transaction begins only when the work first needs it."""

    def __init__(self, shop, work, window):
        self.shop = shop
        shop.source(deduplicate=window).on("*", name="work")(lambda event: work(event.id))


class Once:
    def __init__(self, shop, work):
        self.shop, self.work = shop, work

    def attempt(self, key="a"):
        try:
            with self.shop.app.app_context():
                self.shop.hooks.once(key, lambda: self.work(key))
        except InProgress:
            return BUSY
        except Exception:
            logging.getLogger(__name__).exception("once(%r) failed", key)
            return FAILED
        return DONE


class View:
    def __init__(self, shop, work):
        self.shop = shop
        shop.config["PROPAGATE_EXCEPTIONS"] = False

        @shop.app.post("/view")
        @shop.hooks.idempotent(scope=None)
        def view():
            work(request.headers["Idempotency-Key"])
            return "done"

    def attempt(self, key="a"):
        answer = self.shop.client.post("/view", headers={"Idempotency-Key": key})
        return _OUTCOMES[answer.status_code]
