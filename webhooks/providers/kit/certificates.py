"""Providers that name their certificate by URL. We trust the URL's host, and check no chain."""

import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature as Mismatch
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.hashes import HashAlgorithm

from ...errors import InvalidSignature, Unavailable
from .base import Composer, Delivery, Provider
from .envelope import Envelope, EnvelopeComposer
from .payloads import moment
from .signing import decoded, encode
from .vendor_signed import VendorSigned, with_private_key

if TYPE_CHECKING:
    import requests

MAX_SECONDS = 5.0
MAX_BYTES = 64 * 1024
MAX_CACHED = 64
CACHE_SECONDS = 86400

# Narrower than URL syntax, so that no HTTP library can find another host in it than we do.
_URL = re.compile(
    r"https://(?P<host>[a-z0-9.-]{1,253})(?::443)?/[\w./-]{0,512}(?P<query>\?[!-~]{0,4096})?",
    re.ASCII,
)


class CertificateSigned(VendorSigned[rsa.RSAPrivateKey], Envelope):
    """One JSON event, with an RSA PKCS #1 v1.5 signature in base64 and a time in ISO 8601."""

    def _signed_by(
        self,
        url: str,
        hosts: Sequence[str],
        message: bytes,
        signature: str,
        algorithm: HashAlgorithm,
        now: float,
    ) -> bool:
        check_url(url, hosts, "the certificate URL")
        offered = decoded([signature], "base64")
        if not any(offered):
            return False
        # A stand-in verifies with its own key, which must never enter the shared cache.
        key = self._private_key.public_key() if self._private_key else public_key(url, hosts, now)
        try:
            key.verify(offered[0], message, PKCS1v15(), algorithm)
        except Mismatch:
            return False
        return True

    def _signature(self, message: bytes, algorithm: HashAlgorithm) -> str:
        return encode(self._signing_key().sign(message, PKCS1v15(), algorithm), "base64")

    def _check_iso_time(self, stamp: str, delivery: Delivery) -> None:
        if signed_at := moment(stamp):
            self._check_age(delivery.now - signed_at.timestamp())
        elif self.tolerance is not None:
            raise InvalidSignature("the signed time is missing or is not an ISO 8601 time")

    def delivery_composer(self) -> Composer[Any]:
        return CertificateComposer(self)


class CertificateComposer(EnvelopeComposer):
    provider: CertificateSigned

    def stand_in(self, secret: str) -> tuple[Provider, str]:
        return with_private_key(self.provider, throwaway_key()), secret


@cache
def throwaway_key() -> rsa.RSAPrivateKey:
    """The key that all stand-ins in this process share, because making an RSA key is slow."""
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def check_url(url: str, hosts: Sequence[str], what: str, *, query: bool = False) -> None:
    """Refuse all but plain HTTPS on one of ``hosts``. A URL may hold a token, so none is quoted."""
    parts = _URL.fullmatch(url)
    if not parts or parts["host"] not in hosts or (parts["query"] and not query):
        raise InvalidSignature(f"{what} is not a plain HTTPS URL on {' or '.join(hosts)}")


def public_key(url: str, hosts: Sequence[str], now: float) -> rsa.RSAPublicKey:
    """The key of the certificate at ``url``, unless that has expired."""
    # The period is in the cache's key, so a withdrawn certificate is not trusted for ever.
    key, expires = _certificate(url, tuple(hosts), int(now // CACHE_SECONDS))
    if now > expires:
        raise InvalidSignature("the signing certificate has expired")
    return key


@lru_cache(MAX_CACHED)
def _certificate(url: str, hosts: tuple[str, ...], period: int) -> tuple[rsa.RSAPublicKey, float]:
    pem = fetch(url, hosts, "the certificate URL")
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        key, expires = certificate.public_key(), certificate.not_valid_after_utc.timestamp()
        if isinstance(key, rsa.RSAPublicKey):
            return key, expires
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        pass
    raise Unavailable("the certificate URL did not give an RSA certificate")


def fetch(
    url: str,
    hosts: Sequence[str],
    what: str,
    *,
    query: bool = False,
    post: Mapping[str, str] | None = None,
    statuses: Sequence[int] = (200,),
) -> bytes:
    """GET a URL, or POST JSON to it. Raises :class:`InvalidSignature` or :class:`Unavailable`."""
    check_url(url, hosts, what, query=query)
    outcome: Future[bytes] = Future()

    def download() -> None:
        try:
            outcome.set_result(_download(url, post, statuses))
        except Exception as error:
            outcome.set_exception(error)

    try:
        # The timeout of `requests` is for each read, and does not cover the name look-up.
        threading.Thread(target=download, name="webhooks-fetch", daemon=True).start()
        return outcome.result(MAX_SECONDS)
    except TimeoutError:
        cause = f"it took more than {MAX_SECONDS:g} s"
    except Unavailable as error:
        cause = str(error)
    except Exception as error:
        cause = type(error).__name__  # its message would quote the URL
    raise Unavailable(f"{what} could not be fetched: {cause}")


def _download(url: str, post: Mapping[str, str] | None, statuses: Sequence[int]) -> bytes:
    import requests  # slow to load, and most apps never fetch a certificate

    deadline, body = time.monotonic() + MAX_SECONDS, b""
    with requests.request(
        "GET" if post is None else "POST",
        url,
        json=post,
        timeout=MAX_SECONDS,
        allow_redirects=False,
        stream=True,
        hooks={"response": partial(_check_status, statuses)},
    ) as response:
        for chunk in response.iter_content(4096):
            body += chunk
            if len(body) > MAX_BYTES:
                raise Unavailable(f"the answer is over the limit of {MAX_BYTES:,} bytes")
            if time.monotonic() > deadline:
                raise TimeoutError
    return body


def _check_status(statuses: Sequence[int], response: "requests.Response", **_: Any) -> None:
    """A hook, because `requests` reads all of a redirect's body even when it does not follow it."""
    if response.status_code not in statuses:
        response.close()
        raise Unavailable(f"the answer was {response.status_code}")
