"""A closed-loop HTTP client for loopback, light enough to leave the cores to the server."""

import re
import selectors
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.support.servers import gunicorn
from webhooks.providers import Delivery, Stripe

from .host import SECRET

CONNECTIONS = 16
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@dataclass
class Run:
    seconds: float
    latencies: list[float]

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


@contextmanager
def serving(app, workers=2, env=None):
    """Yields the port of a gunicorn with 4 threads in each worker."""
    with gunicorn(f"benchmarks.{app}", env, workers, 4, stderr=subprocess.DEVNULL) as url:
        yield urlsplit(url).port


def signed_request(body: bytes) -> bytes:
    return raw_request("/webhooks/stripe", Stripe().sign(Delivery(body), SECRET).headers, body)


def raw_request(path: str, headers, body: bytes) -> bytes:
    signature = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = (
        f"POST {path} HTTP/1.1\r\nHost: shop.example\r\n"
        "User-Agent: Stripe/1.0\r\nAccept: */*\r\n"
        f"Content-Type: application/json; charset=utf-8\r\n{signature}"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


def drive(port: int, requests: list[bytes], status: int = 200) -> Run:
    """Send each request once. Any answer but ``status`` stops the benchmark.

    Each gets a new connection, as from a proxy: kept-alive ones would stay on whichever worker
    accepted them, and the uneven split would drown the difference between receivers.
    """
    selector, waiting, latencies = selectors.DefaultSelector(), iter(requests), []

    def send_next() -> None:
        if request := next(waiting, None):
            sent_at, peer = time.perf_counter(), socket.socket()
            peer.connect(("127.0.0.1", port))
            peer.sendall(request)
            selector.register(peer, selectors.EVENT_READ, (sent_at, bytearray()))

    start = time.perf_counter()
    for _ in range(CONNECTIONS):
        send_next()
    while selector.get_map():
        ready = selector.select(timeout=120)
        if not ready:
            raise TimeoutError("the server stopped answering")
        for key, _ in ready:
            sent_at, answer = key.data
            answer += (chunk := key.fileobj.recv(65536))
            head, blank, body = answer.partition(b"\r\n\r\n")
            if chunk and not (blank and len(body) >= int(_LENGTH.search(head)[1])):
                continue
            if not head.startswith(b"HTTP/1.1 %d" % status):
                raise RuntimeError(f"the server answered {bytes(answer[:500])!r}")
            latencies.append(time.perf_counter() - sent_at)
            selector.unregister(key.fileobj)
            key.fileobj.close()
            send_next()
    return Run(time.perf_counter() - start, latencies)
