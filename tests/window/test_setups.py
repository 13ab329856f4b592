"""A window's handlers begin their transaction late. That must work with every kind of ``db``."""

from contextlib import closing, nullcontext

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import sessionmaker

from webhooks import Webhooks
from webhooks.providers import GoCardless
from webhooks.testing import deliver

from ..support.shop import SECRET, Base, Effect
from .helpers import batch


class Site:
    def __init__(self, kind, url, window, accept=None):
        self.app = Flask("site")
        self.app.testing = True
        one = {} if url == "sqlite://" else {"pool_size": 1, "max_overflow": 0, "pool_timeout": 1}
        if kind == "extension":
            self.app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS=one)
            self.db = SQLAlchemy(self.app)
        elif kind == "lite":
            self.app.config["SQLALCHEMY_ENGINES"] = {"default": {"url": url, **one}}
            self.db = pytest.importorskip("flask_sqlalchemy_lite").SQLAlchemy(self.app)
        else:
            engine = sa.create_engine(url, **one)
            self.db = engine if kind == "engine" else sessionmaker(engine)
        with self.app.app_context():
            self.engine = self.db.engine if kind in ("extension", "lite") else engine
        Base.metadata.create_all(self.engine)
        self.hooks = Webhooks(self.db)
        self.source = self.hooks.source(
            "batches", GoCardless(), secret=SECRET, deduplicate=window, accept=accept
        )

    def deliver(self, *ids):
        if "webhooks" not in self.app.blueprints:
            self.app.register_blueprint(self.hooks)
        return deliver(self.app.test_client(), "batches", batch(*ids)).status_code

    def effects(self):
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.select(Effect.what).order_by(Effect.id)))


@pytest.fixture
def make_site(window, tmp_path):
    sites = []

    def make(kind, url=f"sqlite:///{tmp_path}/site.db", **options):
        sites.append(Site(kind, url, window, **options))
        return sites[-1]

    yield make
    for each in sites:
        each.engine.dispose()


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("db", ["extension", "lite", "engine", "sessionmaker"])
def test_a_batch_with_a_failure_on_one_connection(make_site, db, in_memory):
    site, broken = make_site(db, "sqlite://") if in_memory else make_site(db), {"b"}

    @site.source.on("*")
    def credit(event):
        site.hooks.session.add(Effect(what=event.id))
        site.hooks.session.commit()
        assert event.id not in broken

    assert (site.deliver("a", "b", "c"), site.effects()) == (500, ["a", "c"])
    broken.clear()
    assert (site.deliver("a", "b", "c"), site.effects()) == (200, ["a", "c", "b"])


@pytest.mark.parametrize("ids", ["a", "ab"])
@pytest.mark.parametrize("place", ["before_request", "accept"])
@pytest.mark.parametrize("db", ["extension", "lite"])
def test_an_object_that_was_loaded_earlier_can_be_changed(make_site, db, place, ids):
    loaded = []

    def load(*event):
        loaded.append(site.db.session.scalars(sa.select(Effect)).one())
        return True if event else None

    site = make_site(db, accept=load if place == "accept" else None)
    if place == "before_request":
        site.app.before_request(load)
    with site.engine.begin() as connection:
        connection.execute(sa.insert(Effect).values(what="old"))

    @site.source.on("*")
    def change(event):
        loaded[0].what = event.id

    assert (site.deliver(*ids), site.effects()) == (200, [ids[-1]])
    assert site.engine.pool.checkedout() == 0


@pytest.mark.parametrize("db", ["extension", "lite"])
def test_a_batchs_callbacks_leave_no_connection_behind(make_site, db):
    site, sessions = make_site(db), []

    def look():
        sessions.append(site.db.session)
        site.db.session.scalars(sa.select(Effect)).all()

    @site.source.on("*")
    def credit(event):
        site.hooks.session.add(Effect(what=event.id))
        site.hooks.after_commit(look)

    assert site.deliver("a", "b") == 200
    assert (len(sessions), site.engine.pool.checkedout()) == (2, 0)


def test_the_apps_own_writes_are_committed_for_a_duplicate_too(make_site):
    site = make_site("extension")
    site.app.before_request(lambda: site.db.session.add(Effect(what="audit")))
    assert [site.deliver("a"), site.deliver("a")] == [200, 200]
    assert site.effects() == ["audit"] * 2


@pytest.mark.parametrize("writes_again", [False, True])
def test_a_handler_cannot_hide_that_its_transaction_never_began(make_site, writes_again):
    site, is_busy = make_site("extension"), True

    def write_or_carry_on(what):
        try:
            site.db.session.add(Effect(what=what))
            site.db.session.commit()
        except Exception:
            site.db.session.rollback()

    @site.source.on("*")
    def credit(event):
        with closing(site.engine.raw_connection()) if is_busy else nullcontext():
            write_or_carry_on("first")
        if writes_again:
            write_or_carry_on("second")

    assert (site.deliver("a"), site.effects()) == (503, [])
    is_busy = False
    assert (site.deliver("a"), site.effects()) == (200, ["first", "second"][: 1 + writes_again])
