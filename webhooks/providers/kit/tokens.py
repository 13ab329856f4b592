"""JSON Web Tokens in a header. The provider fixes the algorithm, and no error quotes a token."""

import re
from typing import Any

from ...errors import InvalidSignature

_KEY_ID = re.compile(r"[\w-]{1,128}", re.ASCII)
_MAX_LENGTH = 8192


class Token:
    """A token as it came. Its claims prove nothing until :meth:`is_signed_by` says so."""

    def __init__(self, text: str, algorithm: str, header_name: str) -> None:
        if not (parts := _decoded(text)):
            raise InvalidSignature(f"the {header_name} header does not hold a JWT")
        if parts["header"].get("alg") != algorithm:
            raise InvalidSignature(f"the token's algorithm is not {algorithm}")
        self.key_id: str = parts["header"].get("kid", "")
        if not _KEY_ID.fullmatch(self.key_id):
            raise InvalidSignature("the token's key ID is missing or malformed")
        self.claims: dict[str, Any] = parts["payload"]
        self._text, self._algorithm = text, algorithm

    def time(self, claim: str) -> int:
        value = self.claims.get(claim)
        if isinstance(value, int | float) and 0 < value < 10**12:
            return int(value)
        raise InvalidSignature(f"the token's {claim} is missing or is not a Unix time")

    def is_signed_by(self, public_key: Any) -> bool:
        import jwt

        try:
            jwt.PyJWS().decode(self._text, public_key, algorithms=[self._algorithm])
        except jwt.InvalidTokenError:
            return False
        return True


def stand_in_token(claims: dict[str, Any], private_key: Any, algorithm: str) -> str:
    import jwt

    return jwt.encode(claims, private_key, algorithm, headers={"kid": "stand-in"})


def _decoded(text: str) -> dict[str, Any] | None:
    import jwt

    if len(text) > _MAX_LENGTH:
        return None
    try:
        return jwt.decode_complete(text, options={"verify_signature": False})
    except (jwt.InvalidTokenError, ValueError, RecursionError):
        return None
