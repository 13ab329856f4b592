"""Recognising a vendor's other products, so that the refusal can name them."""

import re

from ...errors import MissingSignature
from .base import Delivery

_FORM_START = re.compile(rb"[\w%.+-]{1,200}=")


def refuse_form_with(field: str, delivery: Delivery, cause: str) -> None:
    """Refuse a URL-encoded or multipart form that has ``field``. A stranger's is not parsed."""
    body, name = delivery.body, field.encode()
    if body.startswith(b"--"):
        has_field = b'name="%s"' % name in body
    else:
        has_field = body.startswith(name + b"=") or bool(
            _FORM_START.match(body) and b"&%s=" % name in body
        )
    if has_field:
        raise MissingSignature(cause)
