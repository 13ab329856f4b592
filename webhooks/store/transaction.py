"""The transaction in which users' code runs, and the Session that joins it.

Users' code calls ``commit()`` and ``rollback()`` freely. Here those act on a savepoint, and only
we commit for real, together with our record of what ran.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction

from ..errors import Unavailable
from .dialects import describe, driver
from .link import Link
from .writes import holds_writes

if TYPE_CHECKING:
    from .database import Database

_current: "ContextVar[Transaction | None]" = ContextVar("webhooks.transaction", default=None)
current_transaction = _current.get


class Transaction:
    def __init__(self, database: "Database", link: Link) -> None:
        self.link = link
        self.database = database
        self.session = database.session()
        #: As in a view, where a handler's writes are kept whether it commits or not.
        self.keeps_only_commits = False
        self._root = link.connection.get_transaction()
        self._escape: RuntimeError | None = None
        self._callbacks: list[tuple[SessionTransaction, Callable[[], object]]] = []

    def after_commit(self, function: Callable[[], object]) -> None:
        session = self.session
        within = session.get_nested_transaction() or session.get_transaction() or session.begin()
        self._callbacks.append((within, function))

    def keep_session(self) -> None:
        """Write out all that the Session holds. Users' code has returned."""
        self._check_intact()
        # No one is left to roll back, so a Session that has not begun needs no savepoint.
        self.session.join_transaction_mode = "rollback_only"
        self.session.commit()

    def keep_commits(self) -> None:
        """Drop what users' code has not committed. It has returned."""
        self._check_intact()
        # A callback that follows the last commit is dropped only along with writes.
        callbacks = None if holds_writes(self.session) else list(self._callbacks)
        self.session.rollback()
        self._callbacks = self._callbacks if callbacks is None else callbacks

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block if it raises, what it wrote through ``link`` too."""
        with self.session.begin_nested():
            self.session.connection(bind_arguments={"bind": self.link.connection})
            yield

    @contextmanager
    def commits_held_back(self) -> Iterator[None]:
        """In the block, ``commit()`` and ``rollback()`` reach no further back than its start."""
        session = self.session
        current = session.begin_nested()

        def restart_after(ending: str) -> None:
            nonlocal current
            getattr(current, ending)()
            current = session.begin_nested()

        shadows = {ending: partial(restart_after, ending) for ending in ("commit", "rollback")}
        outer_shadows = {name: vars(session)[name] for name in shadows if name in vars(session)}
        vars(session).update(shadows)
        try:
            yield
            current.commit()
        finally:
            for name in shadows:
                delattr(session, name)
            vars(session).update(outer_shadows)

    def _check_intact(self) -> None:
        if self._escape:
            raise self._escape  # even if the user's code caught it
        if not (self._root and self._root.is_active):
            raise RuntimeError(
                "The transaction was ended through its raw connection. Call commit() and "
                "rollback() on the session."
            )
        if self.database.shares_session and self.database.open_session() is not self.session:
            raise RuntimeError("The session was removed in the middle of its transaction.")

    def _refuse_escape(self, what: str) -> None:
        self._escape = RuntimeError(
            f"{what} would escape the transaction that makes these writes happen exactly once. "
            "Use hooks.session (under Flask-SQLAlchemy, db.session), or hooks.after_commit()."
        )
        raise self._escape

    @contextmanager
    def _joined(self) -> Iterator[None]:
        session, connection = self.session, self.link.connection
        usual_bind, usual_mode = session.get_bind, session.join_transaction_mode

        def get_bind(*args: Any, **kwargs: Any) -> sa.Engine | sa.Connection:
            bind = usual_bind(*args, **kwargs)
            return connection if bind is connection.engine else bind

        if session.in_transaction():
            session.commit()
        session.expire_all()
        known = set(session.identity_map.values())
        # Flask-SQLAlchemy's Session ignores `bind`.
        session.get_bind = get_bind  # type: ignore[method-assign]
        session.join_transaction_mode = "create_savepoint"
        token = _current.set(self)
        try:
            yield
        except BaseException:
            with suppress(Exception):  # the real rollback follows
                session.rollback()
            # Rows that were "committed" to a savepoint are about to vanish.
            for each in set(session.identity_map.values()) - known:
                if each in session:
                    session.expunge(each)
            session.expire_all()
            raise
        finally:
            _current.reset(token)
            del session.get_bind
            session.join_transaction_mode = usual_mode
            if not self.database.shares_session:
                session.close()


@contextmanager
def users_transaction(database: "Database", link: Link) -> Iterator[Transaction]:
    """One real commit for the block. It must end its use of the Session before it leaves."""
    inside = False
    try:
        with link.transaction():
            transaction = Transaction(database, link)
            with transaction._joined():
                inside = True
                yield transaction
                inside = False
    except Exception as error:
        # An outage is not the fault of the code that it interrupts.
        outage = not inside and isinstance(error, sa.exc.OperationalError)
        if outage or link.connection.invalidated:
            raise Unavailable(f"the database is unavailable: {describe(error)}") from error
        raise
    link.afterwards.extend(function for _, function in transaction._callbacks)


@sa.event.listens_for(Session, "after_begin")
def _refuse_second_session(session: Session, begun: object, connection: sa.Connection) -> None:
    ours = _current.get()
    if ours and session is not ours.session and connection.engine is ours.database.engine:
        ours._refuse_escape("A second Session")


@sa.event.listens_for(sa.Engine, "commit")
def _refuse_real_commit(connection: sa.Connection) -> None:
    ours = _current.get()
    if ours and connection.engine is ours.database.engine:
        # SQLAlchemy will take the transaction for ended, and would pool it with its writes.
        driver(connection).rollback()
        ours._refuse_escape("A commit on a raw connection")


@sa.event.listens_for(Session, "after_soft_rollback")
def _drop_rolled_back_callbacks(session: Session, rolled_back: SessionTransaction) -> None:
    ours = _current.get()
    if ours and session is ours.session:
        ours._callbacks = [each for each in ours._callbacks if not _within(each[0], rolled_back)]


def _within(inner: SessionTransaction | None, outer: SessionTransaction) -> bool:
    return inner is not None and (inner is outer or _within(inner.parent, outer))
