"""A stand-in for Stripe's list of events, on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from urllib.parse import parse_qsl


@contextmanager
def stripe_list(newest_first, before_answering=lambda key, page: None):
    """Yields its URL. ``newest_first(key, after)`` yields the events that follow an event's ID."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            query = dict(parse_qsl(self.path.partition("?")[2]))
            key, limit = self.headers["Authorization"].removeprefix("Bearer "), int(query["limit"])
            since, until = int(query["created[gte]"]), int(query["created[lte]"])
            events = newest_first(key, query.get("starting_after"))
            found = list(
                islice((it for it in events if since <= it["created"] <= until), limit + 1)
            )
            before_answering(key, found[:limit])
            body = json.dumps({"data": found[:limit], "has_more": len(found) > limit}).encode()
            with suppress(ConnectionError):  # the caller was killed
                self.send_response(200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
