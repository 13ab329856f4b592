"""The values that ``order=`` returns, in a form that is stored and compared without loss."""

from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

#: As JSON: ``{kind: text}``, or a list of ranks for a tuple. Stored ranks depend on this format.
Rank = dict[str, str] | list["Rank"]

_READERS: dict[str, Callable[[str], object]] = {
    "number": Decimal,
    "string": str,
    "datetime": datetime.fromisoformat,
}


def rank_of(value: object) -> Rank:
    if isinstance(value, tuple):
        if not value:
            raise ValueError("The order= value is an empty tuple, which says nothing of the order.")
        return [rank_of(part) for part in value]
    if isinstance(value, str):
        return {"string": value}
    if isinstance(value, datetime):
        return {"datetime": value.isoformat()}
    if not isinstance(value, int | float | Decimal):
        raise TypeError(
            "The order= value must be a number, a string, a datetime or a tuple of those, "
            f"not {'None' if value is None else type(value).__name__}."
        )
    number = value if isinstance(value, Decimal) else Decimal.from_float(value)
    if number.is_nan():
        raise ValueError("The order= value is NaN, which is neither before nor after any other.")
    return {"number": str(number)}


def is_before(rank: Rank, arrived: datetime, stored: Rank, stored_arrived: datetime) -> bool:
    """Compares the ranks as Python would their values, and then the times of arrival."""
    try:
        return (_value(rank), arrived) < (_value(stored), stored_arrived)
    except TypeError:
        raise TypeError(
            f"The order= value is {_describe(rank)}, which cannot be compared with this key's "
            f"last, {_describe(stored)}. Return one kind of value for a key. To change the kind, "
            "change the latest= key too."
        ) from None


def _value(rank: Rank) -> Any:
    if isinstance(rank, list):
        return tuple(map(_value, rank))
    ((kind, text),) = rank.items()
    return _READERS[kind](text)


def _describe(rank: Rank) -> str:
    if isinstance(rank, list):
        return f"a tuple of ({', '.join(map(_describe, rank))})"
    if "datetime" in rank:
        return f"a datetime {'with' if _value(rank).tzinfo else 'without'} a time zone"
    return f"a {next(iter(rank))}"
