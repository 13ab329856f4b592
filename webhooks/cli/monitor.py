"""``status`` and ``check``."""

from collections.abc import Iterator

import click
from rich.table import Column
from rich.text import Text
from werkzeug.exceptions import BadRequest

from ..errors import ConfigurationError
from ..model.records import UNFINISHED, Record, Selection, State
from ..model.text import counted, printable, span
from ..operations import catching_up, health, traffic
from ..runtime import Runtime
from ..store import counts, search
from . import terminal
from .command import examples, json_option
from .filters import source_option, sources_named
from .terminal import safe, when


@click.command(epilog=examples("status", "status --source stripe --json"))
@source_option
@json_option
def status(runtime: Runtime, source: tuple[str, ...], as_json: bool) -> None:
    """Count events, refusals and keys, and show the last delivery and oldest unfinished event."""
    sources = sources_named(runtime, source)
    with runtime.database.reading() as connection:
        numbers = counts.by_state(connection, sources)
        keys = counts.key_counts(connection)
    oldest = {name: _oldest_unfinished(runtime, name) for name in sources}
    flows = {each.source: each for each in traffic.of(runtime.tally, sources)}
    if as_json:
        for name, record in oldest.items():
            by_state = {state.value: numbers[name, state] for state in State}
            waiting = record and terminal.as_json(record)
            terminal.print_json(
                {
                    "source": name,
                    "counts": by_state,
                    "oldest_unfinished": waiting,
                    **_traffic_json(flows[name]),
                }
            )
        terminal.print_json({"keys": keys})
        return
    columns = [Column("SOURCE"), *(Column(state.upper(), justify="right") for state in State)]
    rows = [
        [safe(name, "bold"), *(_count(numbers[name, state], state) for state in State)]
        for name in sources
    ]
    terminal.print_table(columns, rows)
    print()
    for flow in flows.values():
        print(_traffic_line(flow))
    if first := min(filter(None, oldest.values()), key=lambda it: it.received_at, default=None):
        what = f"{first.source} {first.id}, {first.state}, received {when(first.received_at)}"
        print(f"\nOldest unfinished: {printable(what)}")
    else:
        print("\nNothing is unfinished.")
    print("Keys:", ", ".join(f"{n:,} {kind}" for kind, n in keys.items() if n) or "none")


def _traffic_json(flow: traffic.Traffic) -> dict[str, object]:
    return {
        "last_delivery_at": flow.last_delivery_at and flow.last_delivery_at.isoformat(),
        "silent": flow.is_silent,
        "refusals": dict(flow.refusals),
        "kept_refusals": flow.kept,
    }


def _traffic_line(flow: traffic.Traffic) -> str:
    last = flow.last_delivery_at
    line = f"{flow.source}: " + (f"last delivery {when(last)}" if last else "no delivery yet")
    if flow.expect_every:
        line += f", expected every {span(flow.expect_every)}"
    if flow.refusals:
        causes = ", ".join(f"{n:,} {cause}" for cause, n in flow.refusals.most_common())
        line += f"; refused in the last day: {causes}"
    return f"{line}; {counted(flow.kept, 'refused request')} kept" if flow.kept else line


def _count(number: int, state: State) -> Text:
    return safe(f"{number:,}", str(terminal.status(state).style) if number else "dim")


def _oldest_unfinished(runtime: Runtime, source: str) -> Record | None:
    return search.oldest(runtime.database, Selection(sources=(source,), states=UNFINISHED))


@click.command(epilog=examples("check || echo 'webhooks need attention'"))
@source_option
def check(runtime: Runtime, source: tuple[str, ...]) -> None:
    """Exit with 1 if anything needs a person.

    That is: a source that refuses its deliveries or has gone silent, dead or overdue events,
    events that cannot be decrypted, conflicts, a failed backfill, overdue pruning, an outdated
    schema, a missing CSRF exemption or too short a WEBHOOKS_KEEP_IDS.
    """
    sources = sources_named(runtime, source)
    problems = [*runtime.settings.problems(), *_csrf_problems(runtime)]
    try:
        problems += health.problems(runtime.database, runtime.settings, sources)
        named = [runtime.sources[name] for name in sources]
        problems += catching_up.problems(runtime.database, runtime.settings.backfill_every, named)
        for notice in catching_up.waiting(runtime.database, named):
            terminal.console().print(safe(notice, "yellow"), soft_wrap=True)
        problems += [it for flow in traffic.of(runtime.tally, sources) for it in flow.problems()]
    except ConfigurationError as error:
        problems.append(str(error))
    for problem in problems:
        terminal.console().print(safe(problem, "red"), soft_wrap=True)
    if problems:
        raise click.exceptions.Exit(1)
    terminal.console().print(safe("All is well.", "green"))


def _csrf_problems(runtime: Runtime) -> Iterator[str]:
    """Asks Flask-WTF's own hook what it would do with a delivery."""
    app = runtime.app
    hooks = app.before_request_funcs.get(None, [])
    guards = [hook for hook in hooks if getattr(hook, "__module__", "").startswith("flask_wtf")]
    for name, source in runtime.sources.items():
        path = runtime.path(name, "tenant" if callable(source.secret) else None)
        with app.test_request_context(path, method="POST"):
            try:
                for guard in guards:
                    guard()
            except (BadRequest, RuntimeError):  # RuntimeError means that there is no SECRET_KEY
                yield f"{name}: Flask-WTF would refuse every delivery. Add csrf.exempt(hooks)."
