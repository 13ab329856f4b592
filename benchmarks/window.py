"""A Redis window against the stored path on PostgreSQL, with a handler that does nothing."""

import argparse
import hashlib
import json
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

from tests.support.redis_servers import OwnRedis
from webhooks.providers import Delivery, SendGrid

from .load import drive, raw_request, serving
from .stock import database

WARM_UP = 300
KEYS_MEASURED = 100_000
SIGNER, KEY = SendGrid().delivery_composer().stand_in("")


def opened(name):
    """A model-written SendGrid event of about 400 bytes."""
    token = hashlib.sha256(name.encode()).hexdigest()
    return {
        "email": f"reader-{token[:8]}@example.com",
        "event": "open",
        "ip": "192.0.2.7",
        "category": ["newsletter"],
        "sg_content_type": "html",
        "sg_event_id": token[:22],
        "sg_machine_open": False,
        "sg_message_id": f"{token[22:44]}.filterdrecv-5645d9c87f-6r2ch-1-62847C63-2D.0",
        "timestamp": int(time.time()),
        "useragent": "Mozilla/5.0 (Windows NT 10.0; Win64; x64; rv:140.0) Gecko/20100101",
    }


def batch(name, size):
    body = json.dumps([opened(f"{name} {n}") for n in range(size)]).encode()
    return raw_request("/webhooks/sendgrid", SIGNER.sign(Delivery(body), KEY).headers, body)


def race(ports, size, requests, rounds, target):
    """Each round sends the same new events to every receiver in turn."""
    rates = defaultdict(list)
    for turn in range(rounds):
        sent = [batch(f"{size} {turn} {n}", size) for n in range(requests)]
        for name in list(ports)[:: -1 if turn % 2 else 1]:
            rates[name].append(drive(ports[name], sent).rate * size)
    print(f"{size:,} to a request")
    for name, each in rates.items():
        print(f"  {name:8} {statistics.median(each):7,.0f} events a second")
    for name in [it for it in rates if it != "stored"]:
        ratios = [a / b for a, b in zip(rates[name], rates["stored"], strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        verdict = f"{'meets' if ratio >= target else 'MISSES'} {target}" if name == "window" else ""
        print(f"  {name} / stored: {ratio:.2f} (quartiles {low:.2f}, {high:.2f}) {verdict}")


def bytes_for_each_key(client, port):
    """By the server's own count, so the tables that hold keys and expiries are included."""

    def used():
        client.client_kill_filter(_type="normal", skipme=True)  # their buffers would count too
        return client.info("memory")["used_memory"]

    client.flushall()
    before = used()
    drive(port, [batch(f"memory {n}", 1000) for n in range(KEYS_MEASURED // 1000)])
    keys = client.dbsize()
    version = client.info("server")["redis_version"]
    print(f"Redis {version} uses {(used() - before) / keys:.0f} bytes for each of {keys:,} keys")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        redis = stack.enter_context(OwnRedis())
        stored_url, window_url = (stack.enter_context(database("postgresql")) for _ in range(2))
        apps = {
            "stored": f"receiver:opens({stored_url!r}, {KEY!r})",
            "window": f"receiver:opens({window_url!r}, {KEY!r}, {redis.url!r})",
            "floor": f"rivals:opens_floor({KEY!r})",
        }
        ports = {name: stack.enter_context(serving(app)) for name, app in apps.items()}
        for port in ports.values():
            drive(port, [batch(f"warm {n}", 1) for n in range(WARM_UP)])
        race(ports, size=1, requests=1000, rounds=rounds, target=2.5)
        del ports["floor"]
        race(ports, size=1000, requests=8, rounds=rounds, target=10)
        bytes_for_each_key(redis.client, ports["window"])


if __name__ == "__main__":
    main()
