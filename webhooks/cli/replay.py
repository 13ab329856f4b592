"""``replay``."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import click

from ..plans import replay_plan
from ..records import Record, State
from ..replay import Report
from ..replay import replay as replay_stored
from ..runtime import Runtime
from ..store import search
from . import terminal
from .command import examples, json_option
from .filters import Filters, resolve, with_filters
from .terminal import safe, status


@click.command(epilog=examples("replay", "replay evt_123", "replay --state dead --since 12h"))
@with_filters
@json_option
def replay(runtime: Runtime, filters: Filters, as_json: bool) -> None:
    """Run stored events again, oldest first.

    Handlers that have succeeded are skipped. With no ID or filter it takes the failed and dead
    events.
    """
    selection = filters.selection
    if not filters.given:
        selection = replace(selection, states=(State.FAILED, State.DEAD))
    records: Iterable[Record] = (
        resolve(runtime, selection)
        if selection.ids
        else search.find(runtime.database, selection, newest_first=False)
    )
    reports = replay_stored(runtime.dispatcher, runtime.channels, records, replay_plan("cli"))
    _print_reports(terminal.tracked(reports, "Replaying"), as_json, bool(selection.ids))


def _print_reports(reports: Iterable[Report], as_json: bool, name_skipped: bool) -> None:
    out, counts, failed = terminal.console(), Counter[str](), False
    for report in reports:
        counts[report.result] += 1
        failed |= not report.ok
        record = report.record
        if as_json:
            extra = {"result": report.result, "handlers": report.handlers, "detail": report.detail}
            terminal.print_json({**terminal.as_json(record), **extra})
        elif name_skipped or report.result != "skipped":
            detail = report.detail or ", ".join(report.handlers)
            line = safe(f"{record.source} {record.id}  {record.state}  ") + safe(detail, "dim")
            word = status(report.result)
            word.pad_right(9 - len(word))
            out.print(word, line, soft_wrap=True)
    if not as_json:
        totals = ", ".join(f"{count:,} {result}" for result, count in counts.items())
        print(f"{totals}." if counts else "Nothing to replay.")
    if failed:
        raise SystemExit(1)
