"""Keeping secrets out of storage, logs and error reports."""

import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, wraps
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# A shorter secret would be found by chance inside other text.
_SHORTEST_SOUGHT = 8
_CREDENTIAL = re.compile(
    "authorization|cookie|secret|password|api-?key|(auth|access|id)-token|jwt", re.IGNORECASE
)
# "Key" alone says nothing: Bitbucket sends the event's type in X-Event-Key.
_LIKELY_CREDENTIAL = re.compile(
    r"""
    (?: (?<!idempotency-)token | credentials? | bearer | assertion
      | \b(?: (?:basic|o)?auth | authentication | pass(?:wd|code|phrase|key)? | pwd )
      | (?: ^x | access | admin | app | application | auth | callback | client | consumer
          | encryption | functions | hook | licen[cs]e | master | private | security | service
          | session | shared | signature | signing | subscription | verification | verify )-?key
    ) (?:-?v?\d+)? $
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CREDENTIAL_VALUE = re.compile(r"(?:bearer \S+|basic [\w+/=]{12,})$", re.IGNORECASE)
# Proxies repeat the URL in headers such as X-Original-Uri.
_CREDENTIAL_IN_URL = re.compile(r"[?&][\w.-]{0,40}(?:token|secret|key|password)=", re.IGNORECASE)


class Secret(Generic[T]):
    """Holds a secret in a local variable, where error reporters would read a plain string."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "<secret>"


def is_credential(name: str, value: str, secrets: Iterable[Secret[str]] = ()) -> bool:
    """Whether a header is surely a credential. None of the user's code sees such a header."""
    return _has(_CREDENTIAL, name) or any(
        value == secret.value or (len(secret.value) >= _SHORTEST_SOUGHT and secret.value in value)
        for secret in secrets
    )


def storable(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers to store, without those that are likely to be credentials.

    A source's ``tenant`` and ``accept`` functions may still read those.
    """
    return {
        name: value
        for name, value in headers.items()
        if not (
            _has(_LIKELY_CREDENTIAL, name)
            or _CREDENTIAL_VALUE.match(value)
            or _CREDENTIAL_IN_URL.search(value)
        )
    }


@lru_cache(maxsize=256)
def _has(pattern: re.Pattern[str], header_name: str) -> bool:
    """Every delivery has much the same names, and the patterns are slow."""
    return bool(pattern.search(header_name))


def masked(text: str, secrets: Iterable[Secret[str]]) -> str:
    for secret in secrets:
        if len(secret.value) >= _SHORTEST_SOUGHT:
            text = text.replace(secret.value, repr(secret))
    return text


def bare_url(url: str) -> str:
    """Without the query, the user and the password, any of which may be a credential."""
    return re.sub("^([^/]*//)[^/]*@", r"\1", url.partition("?")[0])


def forget_locals(error: BaseException | None) -> None:
    """Empty the finished frames of an exception and its causes. Their files and lines remain."""
    waiting, seen = [error], set()
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            traceback.clear_frames(each.__traceback__)
            waiting += [each.__cause__, each.__context__]
            if isinstance(each, BaseExceptionGroup):
                waiting += each.exceptions


def handles_secrets(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that holds secrets, so that its tracebacks carry no local variables."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            forget_locals(error)
            raise

    return guarded
