"""A proxy on loopback that counts a database's round trips, and can make each one longer."""

import multiprocessing
import select
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress

import sqlalchemy as sa

_CHUNK = 1 << 16


@contextmanager
def proxied(url, delay=0.0):
    """Yields the URL by way of the proxy, and a counter whose ``value`` is the trips so far."""
    url, trips = sa.make_url(url), multiprocessing.Value("q")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # In a process of its own, so that it never waits for this one's interpreter lock.
        arguments = (listener, (url.host, url.port or 5432), delay, trips)
        proxy = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
        proxy.start()
        try:
            url = url.set(host="127.0.0.1", port=listener.getsockname()[1])
            yield url.render_as_string(hide_password=False), trips
        finally:
            proxy.kill()
            proxy.join()


def _serve(listener, address, delay, trips):
    while True:
        link = _Link(listener.accept()[0], socket.create_connection(address))
        threading.Thread(target=link.carry_requests, args=(delay, trips)).start()
        threading.Thread(target=link.carry_answers).start()


class _Link:
    """A round trip begins whenever the client sends after the server has answered."""

    def __init__(self, client, server):
        self._client, self._server, self._answered = client, server, True
        for peer in (client, server):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def carry_requests(self, delay, trips):
        # Requests that are sent without waiting travel together, as they would on a wire.
        on_the_way = deque()
        with self._client, self._server, suppress(OSError):
            while True:
                wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
                if select.select([self._client], [], [], wait)[0]:
                    if not (data := self._client.recv(_CHUNK)):
                        self._server.shutdown(socket.SHUT_RDWR)
                        return
                    on_the_way.append((time.monotonic() + delay, data))
                    if self._answered:
                        self._answered = False
                        with trips.get_lock():
                            trips.value += 1
                while on_the_way and on_the_way[0][0] <= time.monotonic():
                    self._server.sendall(on_the_way.popleft()[1])

    def carry_answers(self):
        with suppress(OSError):
            while data := self._server.recv(_CHUNK):
                self._answered = True
                self._client.sendall(data)
            self._client.shutdown(socket.SHUT_RDWR)
