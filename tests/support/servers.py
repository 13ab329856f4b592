"""Real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import requests

from .shop import stripe_headers

ROOT = Path(__file__).parents[2]


@contextmanager
def process(*arguments, env=None, **options):
    """A Python module in a process of its own, stopped at the end."""
    command = [sys.executable, "-m", *map(str, arguments)]
    child = subprocess.Popen(command, cwd=ROOT, env={**os.environ, **(env or {})}, **options)
    try:
        yield child
    finally:
        child.terminate()
        try:
            child.communicate(timeout=20)
        finally:
            child.kill()


@contextmanager
def gunicorn(app, env, workers=3, threads=8, ready="/ready", **more):
    """Yields the server's URL once it answers."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        options = ["--preload", "--workers", workers, "--threads", threads, "--graceful-timeout", 1]
        options += ["--bind", f"fd://{listener.fileno()}", app]
        with process("gunicorn", *options, env=env, pass_fds=[listener.fileno()], **more):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            requests.get(url + ready, timeout=60)
            yield url


def post(url, event):
    """The response, or None if the worker died before it answered."""
    body = json.dumps(event).encode()
    try:
        return requests.post(url, data=body, headers=stripe_headers(body), timeout=60)
    except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
        return None


def at_once(calls):
    calls = list(calls)
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value
