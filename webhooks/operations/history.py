"""All that is known about one event, for ``show`` and the dashboard."""

import difflib
from dataclasses import dataclass
from itertools import islice

from ..model import exact_json
from ..model.records import Failure, Record, Selection, State
from ..model.text import printable_lines
from ..store import events, search
from ..store.database import Database

MAX_CONFLICTS = 20
_MAX_DIFF_LINES = 2000


@dataclass(frozen=True)
class History:
    record: Record
    failures: dict[str, Failure]
    #: The newest ``MAX_CONFLICTS``.
    conflicts: list[Record]


def history_of(database: Database, key: str) -> History | None:
    with database.reading() as connection:
        record = events.load(connection, key)
        failures = {failure.handler: failure for failure in events.failures_of(connection, key)}
    if record is None:
        return None
    beside = Selection(sources=(record.source,), ids=(record.id,), states=(State.CONFLICT,))
    found = search.find(database, beside, newest_first=True)
    others = (each for each in found if each.tenant == record.tenant and each.key != key)
    conflicts = events.with_content(database, islice(others, MAX_CONFLICTS))
    return History(record, failures, list(conflicts))


def pretty_payload(record: Record, *, sort_keys: bool = False) -> str:
    """Indented, and safe to print. Empty if it has been pruned."""
    if record.content is None:
        return ""
    payload = exact_json.loads(record.content.payload)
    text = exact_json.dumps(payload, indent=2, ensure_ascii=False, sort_keys=sort_keys)
    return printable_lines(text)


def difference(first: Record, conflict: Record) -> list[str]:
    """The lines of a unified diff, without its file header."""
    before, after = (
        [f"type: {each.type!r}", *pretty_payload(each, sort_keys=True).split("\n")]
        for each in (first, conflict)
    )
    # difflib is quadratic at worst, so it sees a limited number of lines from the first change.
    same = next((n for n, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), 0)
    start = max(same - 3, 0)
    stretch = slice(start, start + _MAX_DIFF_LINES)
    lines = list(difflib.unified_diff(before[stretch], after[stretch], lineterm=""))[3:]
    return ["…" if line.startswith("@@") else line for line in lines]
