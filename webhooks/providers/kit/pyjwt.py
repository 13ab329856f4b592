"""PyJWT is an extra, so it is loaded only when a provider that needs it is made."""

from ...errors import missing_extra


def require_pyjwt(provider_name: str) -> None:
    """Call this in ``__init__``; after it, ``import jwt`` cannot fail."""
    try:
        import jwt
    except ImportError:
        jwt = None  # type: ignore[assignment]
    # Another package on PyPI is also imported as `jwt`.
    if not hasattr(jwt, "PyJWS"):
        raise missing_extra(provider_name, "jwt")
