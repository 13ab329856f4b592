"""Finding a person's text in what is stored, however the sender has spelled it."""

import html
import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from urllib.parse import unquote, unquote_plus

# A form may hold JSON, one of whose strings is JSON again.
_LAYERS = 4
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|(?:\\x[0-9a-fA-F]{2})+|\\["'\\/bfnrt]""")


def holds(stored: str, text: str) -> bool:
    """Whether ``text`` is anywhere in ``stored``, in any case."""
    wanted = _folded(text)
    return any(wanted in _folded(reading) for reading in _readings(stored))


def names(stored: str, name: str) -> bool:
    """Whether ``stored`` has exactly this ID. ``cus_12`` does not name ``cus_1``."""
    whole = re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-])")
    return any(map(whole.search, _readings(stored)))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def _readings(text: str) -> Iterator[str]:
    """The text, and what it becomes as each layer of escapes is taken off."""
    yield text
    yield from _unwrapped(text, unquote)
    if "+" in text:  # it is a space in a form, and itself anywhere else
        yield from _unwrapped(text, unquote_plus)


def _unwrapped(text: str, from_url: Callable[[str], str]) -> Iterator[str]:
    for decode in (_without_backslashes, from_url, html.unescape) * _LAYERS:
        if (decoded := decode(text)) != text:
            yield (text := decoded)


def _without_backslashes(text: str) -> str:
    return _ESCAPE.sub(lambda found: _unescaped(found[0]), text)


def _unescaped(escape: str) -> str:
    """JSON's escapes, and the two that Python's ``repr`` adds in a traceback."""
    if escape[1] == "x":
        return unquote(escape.replace("\\x", "%"))
    return "'" if escape[1] == "'" else str(json.loads(f'"{escape}"'))
