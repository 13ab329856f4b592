"""Today's code opens what a release stored. Its first use runs every later migration."""

import pytest
import sqlalchemy as sa

from ..support.services import new_database
from . import story
from .checks import CHECKS, assert_agrees
from .fixtures import restore, run_script
from .host import VENDORS


@pytest.fixture
def notes(release, kind, blank_url, today):
    notes = restore(release, kind, blank_url)
    today.set_clock(story.TODAY)
    today.open(blank_url)
    yield notes
    today.close()


def test_it_is_found_whole_and_still_counts(today, notes):
    assert_agrees(story.report(today), notes["report"])
    for check in CHECKS:
        check(today, notes)


def test_the_fixture_holds_one_of_everything(notes, blank_url):
    *sources, keys = notes["report"]["status"]
    assert all(keys["keys"][kind] for kind in ("once", "request", "intent", "latest", "token"))
    for state in sources[0]["counts"]:
        assert any(source["counts"][state] for source in sources), state
    assert {each["source"] for each in sources if each["counts"]["done"]} >= set(VENDORS)
    shown = notes["report"]["show"]
    outcomes = {handler["outcome"] for each in shown for handler in each["handlers"]}
    assert outcomes >= {"pending", "failed", "retry", "gave up", "succeeded", "repeat", "stale"}
    for field in ("tenant", "defect", "conflicts", "replays"):
        assert any(each[field] for each in shown), field
    assert [each["id"] for each in shown if each["payload"] is None] == ["pruned"]
    with sa.create_engine(blank_url, poolclass=sa.NullPool).connect() as connection:
        for table in ("webhooks_pieces", "webhooks_failures", "webhooks_horizons"):
            assert connection.exec_driver_sql(f"SELECT count(*) FROM {table}").scalar(), table


@pytest.mark.parametrize("by_script", [False, True], ids=["migrate", "migrate --sql"])
def test_an_upgraded_schema_equals_a_fresh_one(today, notes, kind, blank_url, tmp_path, by_script):
    if by_script:
        engine = sa.create_engine(blank_url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            run_script(connection, today.cli("migrate", "--sql"))
    else:
        today.cli("migrate")
    with new_database(kind, tmp_path) as fresh_url:
        today.open(fresh_url)
        today.cli("migrate")
        today.close()
        assert schema_of(blank_url) == schema_of(fresh_url)


def schema_of(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        metadata = sa.MetaData()
        metadata.reflect(connection)
        statements = [sa.schema.CreateTable(table) for table in metadata.tables.values()]
        for table in metadata.tables.values():
            statements += map(sa.schema.CreateIndex, table.indexes)
        return {
            "revision": connection.exec_driver_sql("SELECT * FROM webhooks_version").all(),
            "statements": sorted(str(each.compile(connection)) for each in statements),
        }
