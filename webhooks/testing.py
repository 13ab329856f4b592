"""For your own tests: deliver correctly signed events, and forget them between tests."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from flask import Flask
from flask.testing import EnvironBuilder, FlaskClient
from werkzeug.test import TestResponse

from .model.credentials import Secret
from .model.logs import log
from .operations import signer
from .providers import Braintree, Discord
from .providers.kit.base import Provider
from .running.source import Source
from .runtime import Runtime, runtimes
from .store.removal import forget_everything
from .web.endpoint import public_url

__all__ = ["deliver", "reset"]

_one_stand_in_at_a_time = threading.RLock()


def deliver(
    client: FlaskClient,
    source_name: str,
    payload: Any,
    *,
    id: str | None = None,
    type: str | None = None,
    tenant: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> TestResponse:
    """Post a correctly signed event through Flask's test client, and return the response.

    :param payload: The provider's JSON as a dict or a list. Bytes or text are the raw body,
        which ``id`` and ``type`` do not change.
    :param id: The event ID, put where the provider puts it. Where that is a header, the default
        comes from the payload, so the same payload again is a duplicate.
    :param type: The event type, likewise.
    :param tenant: For a source whose secret is a function of the tenant, or Shopify's shop.
    :param headers: Added to the request.
    :raises ValueError: If the provider has no place for ``id`` or ``type``, and the payload does
        not already hold that value. With a raw body, or an ``id`` for Braintree or Discord, the
        event is delivered and a warning is logged instead.
    """
    app = client.application
    runtime = _runtime_with(app, source_name)
    source = runtime.sources[source_name]
    headers = {**signer.tenant_headers(source.provider, tenant), **(headers or {})}
    if not callable(source.secret):
        tenant = None
    with app.app_context():
        secrets = source.secrets(tenant)
    if not secrets:
        raise LookupError(f"Source {source_name!r} has no secret for tenant={tenant!r}.")
    path = runtime.path(source_name, tenant)
    url = public_url(source, app.request_class(EnvironBuilder(app, path).get_environ()), tenant)
    body = payload.encode() if isinstance(payload, str) else payload
    with _able_to_sign(runtime, source, secrets[0]) as (provider, secret):
        unsigned = signer.unsigned(provider, body, id, type)
        delivery = signer.signed(provider, unsigned, secret.value, url, headers)
        _refuse_unused(provider, body, signer.unused(provider, body, delivery, id, type))
        query = urlsplit(delivery.url).query
        return client.post(
            f"{path}?{query}" if query else path, data=delivery.body, headers=dict(delivery.headers)
        )


def reset(app: Flask) -> None:
    """Forget all of the app's events, and all keys. Your own tables are left alone."""
    with app.app_context():
        for runtime in runtimes(app).values():
            runtime.tally.forget()
            with runtime.database.connect() as connection:
                forget_everything(connection, list(runtime.sources))


def _refuse_unused(provider: Provider, body: Any, unused: Mapping[str, str]) -> None:
    if not unused:
        return
    message = signer.no_place_for(provider, (f"{name}={it!r}" for name, it in unused.items()))
    # A released manual says that these are ignored, so users' tests may rely on it.
    is_ignored_id = isinstance(provider, Braintree | Discord) and "type" not in unused
    if not (is_ignored_id or isinstance(body, bytes)):
        raise ValueError(message)
    log.warning("%s", message)


def _runtime_with(app: Flask, source: str) -> Runtime:
    for runtime in runtimes(app).values():
        if source in runtime.sources:
            return runtime
    known = sorted(name for runtime in runtimes(app).values() for name in runtime.sources)
    raise LookupError(f"The app has no source named {source!r}. It has: {known}.")


@contextmanager
def _able_to_sign(
    runtime: Runtime, source: Source, secret: Secret[str]
) -> Iterator[tuple[Provider, Secret[str]]]:
    """Where only the vendor can sign, the source trusts a throwaway key for one request."""
    with _one_stand_in_at_a_time:
        source = runtime.sources[source.name]
        if stand_in := source.provider.delivery_composer().stand_in(secret.value):
            provider, key = stand_in
            runtime.sources[source.name] = replace(source, provider=provider, secret=(key,))
            try:
                yield provider, Secret(key)
            finally:
                runtime.sources[source.name] = source
            return
    yield source.provider, secret
