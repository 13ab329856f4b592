"""Finding, at dotted paths, the IDs of the things that an event is about."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ...model.exact_json import plain

#: A step leads to the steps after it. The step ``None`` ends a path.
_Tree = dict[str | None, "_Tree"]


def ids_at(payload: Any, paths: Sequence[str]) -> list[str]:
    """Each ID at any of ``paths``, once. See ``Provider.referenced_id_paths``."""
    found: dict[str, None] = {}
    places = [(payload, _tree((paths,) if isinstance(paths, str) else tuple(paths)))]
    for value, steps in places:  # grows as it is read, so that no nesting is too deep
        if isinstance(value, list):
            places += [(each, steps) for each in value]
        elif isinstance(value, dict):
            for step, rest in steps.items():
                if step == "*":
                    places += [(each, rest) for each in value.values()]
                elif step is None:
                    places.append((value.get("id"), {None: {}}))
                elif (inner := value.get(step)) is not None:
                    places.append((inner, rest))
        elif None in steps and type(plain(value)) in (str, int) and value != "":
            found[str(value)] = None
    return list(found)


def under(parent: str, names: str) -> tuple[str, ...]:
    """The paths to each of the space-separated ``names`` in ``parent``."""
    return tuple(f"{parent}.{name}" for name in names.split())


@lru_cache(maxsize=256)
def _tree(paths: tuple[str, ...]) -> _Tree:
    """Paths merged by their common beginnings, so that a payload is walked once."""
    root: _Tree = {}
    for path in paths:
        node = root
        for step in (*path.split("."), None):
            node = node.setdefault(step, {})
    return root
