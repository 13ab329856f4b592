"""The Redis that tests share, and one of a test's own that it may stop."""

import shutil
import socket
import subprocess
import uuid
from contextlib import contextmanager, suppress

import redis

from .servers import eventually
from .services import REDIS, missing


@contextmanager
def own_prefix():
    """Yields a prefix for keys in the shared Redis, and removes those keys at the end."""
    prefix = f"webhooks-test-{uuid.uuid4().hex}"
    with redis.Redis.from_url(REDIS) as client:
        try:
            client.ping()
        except redis.ConnectionError:
            missing("redis", "does not answer (WEBHOOKS_TEST_REDIS holds its URL)")
        try:
            yield prefix
        finally:
            for key in client.scan_iter(f"{prefix}*", count=1000):
                client.delete(key)


class OwnRedis:
    """It saves nothing, so it comes back empty."""

    def __init__(self):
        if not shutil.which("redis-server"):
            missing("redis", "has no redis-server on the PATH")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(host="127.0.0.1", port=self.port, socket_timeout=5, retry=None)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        self.client.close()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()
