"""What ``keep_refused`` keeps of a request, and which sources can have it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from ..errors import ConfigurationError
from ..model.credentials import Secret, bare_url, is_credential, storable
from ..model.refusals import KeptRequest
from ..providers.kit.base import Delivery, Provider
from ..running.source import SourceConfig
from .arrivals import without_credentials


def check_keepable(most: object, provider: Provider, *, deduplicate: bool, redacts: bool) -> None:
    if isinstance(most, bool) or not isinstance(most, int) or most < 0:
        raise ConfigurationError(f"keep_refused= must be a number of requests, not {most!r}.")
    if most and not deduplicate:
        raise ConfigurationError(
            "keep_refused= cannot go with deduplicate=False: a request that the provider has "
            "sent again would run twice."
        )
    if most and redacts:
        raise ConfigurationError(
            "keep_refused= cannot go with redact=: a request must be kept whole to be verified "
            "again, so the redacted fields would be stored."
        )
    if most and _proof_is_a_credential(provider):
        raise ConfigurationError(
            f"keep_refused= cannot work for {type(provider).__name__}: its proof is in a header "
            "that counts as a credential, and those are never stored."
        )


def to_keep(
    source: SourceConfig, delivery: Delivery, tenant: str | None, secrets: Sequence[Secret[str]]
) -> KeptRequest:
    url, query = bare_url(delivery.url), delivery.url.partition("?")[2]
    is_harmless = not is_credential("", query, secrets) and storable({"": f"?{query}"})
    if query and source.provider.signature_covers_url and is_harmless:
        url = f"{url}?{query}"
    headers = _storable(delivery.headers, source.provider, secrets)
    received_at = datetime.fromtimestamp(delivery.now, UTC)
    return KeptRequest(
        source.name, received_at, tenant, delivery.method, url, headers, delivery.body
    )


def _storable(
    headers: Mapping[str, str], provider: Provider, secrets: Sequence[Secret[str]]
) -> dict[str, str]:
    return storable(without_credentials(headers, provider, secrets))


def _proof_is_a_credential(provider: Provider) -> bool:
    if provider.credential_header_names:
        return True
    secret = Secret("a-made-up-secret")
    try:
        headers = provider.sign(Delivery(b"{}"), secret.value).headers
    except Exception:  # it cannot sign, or not with this secret, so there is no telling
        return False
    return len(_storable(headers, provider, [secret])) < len(headers)
