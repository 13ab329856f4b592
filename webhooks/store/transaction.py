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
        #: As in a view. A handler's writes are kept whether it commits or not.
        self.keeps_only_commits = False
        self._root = link.connection.get_transaction()
        #: Why it must not commit, even if users' code has caught the error and returned.
        self._doom: RuntimeError | None = None
        self._callbacks: list[tuple[SessionTransaction, Callable[[], object]]] = []
        self._begun_for_callback: SessionTransaction | None = None

    def after_commit(self, function: Callable[[], object]) -> None:
        within = self.session.get_nested_transaction() or self.session.get_transaction()
        if within is None:
            within = self._begun_for_callback = self.session.begin()
        self._callbacks.append((within, function))

    def keep_session(self) -> None:
        """Write out all that the Session holds. Users' code has returned."""
        self._check_intact()
        if self.session.in_transaction():
            # No one is left to roll back, so a Session with no savepoint yet needs none.
            self.session.join_transaction_mode = "rollback_only"
            self.session.commit()

    def keep_commits(self) -> bool:
        """Drop what users' code has not committed, and say whether there was any."""
        self._check_intact()
        dropped, callbacks = holds_writes(self.session), list(self._callbacks)
        spoilt = dropped or not self.session.is_active
        self.session.rollback()
        if not spoilt:  # a callback that follows the last commit goes only along with writes
            self._callbacks = callbacks
        return dropped

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block if it raises, what it wrote through ``link`` too."""
        with self.session.begin_nested():
            self.session.connection(bind_arguments={"bind": self.link.connection})
            yield

    @contextmanager
    def commits_held_back(self) -> Iterator[None]:
        """In the block, no way of ending a transaction reaches further back than its start."""
        session = self.session

        def begin(nested: bool = True) -> SessionTransaction:
            return type(session).begin(session, nested=True)

        current = begin()

        def restart_after(ending: str) -> None:
            nonlocal current
            getattr(current, ending)()
            current = begin()

        # Closing keeps the work's writes, as returning from it does.
        commit, rollback = partial(restart_after, "commit"), partial(restart_after, "rollback")
        with _shadowed(session, begin=begin, commit=commit, rollback=rollback, close=commit):
            yield
        current.commit()

    def _begin(self, nested: bool = False) -> SessionTransaction:
        begun, session = self._begun_for_callback, self.session
        if begun and begun is session.get_transaction() and not nested:
            return begun  # users' code has not begun one, so it may
        return type(session).begin(session, nested)

    def _close(self) -> None:
        session = self.session
        if holds_writes(session):
            session.rollback()
            if not self.keeps_only_commits:
                self._doom = RuntimeError(
                    "The session was closed with uncommitted writes, which would be lost. "
                    "Commit first, or leave it open."
                )
        type(session).close(session)

    def _check_intact(self) -> None:
        if self._doom:
            raise self._doom
        if not (self._root and self._root.is_active):
            raise RuntimeError(
                "The transaction was ended through its raw connection. Call commit() and "
                "rollback() on the session."
            )
        if self.database.shares_session and self.database.open_session() is not self.session:
            raise RuntimeError("The session was removed in the middle of its transaction.")

    def _refuse_escape(self, what: str) -> None:
        self._doom = RuntimeError(
            f"{what} would escape the transaction that makes these writes happen exactly once. "
            "Use hooks.session (under Flask-SQLAlchemy, db.session), or hooks.after_commit()."
        )
        raise self._doom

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
        session.join_transaction_mode = "create_savepoint"
        token = _current.set(self)
        try:
            # `get_bind`, because Flask-SQLAlchemy's Session ignores `bind`.
            with _shadowed(session, get_bind=get_bind, begin=self._begin, close=self._close):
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
            session.join_transaction_mode = usual_mode
            if not self.database.shares_session:
                session.close()


@contextmanager
def _shadowed(session: Session, **methods: Callable[..., Any]) -> Iterator[None]:
    """Replace methods on one Session, which the app's own code already holds."""
    own = vars(session)
    outer = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(outer)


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


@sa.event.listens_for(Session, "before_attach")
def _refuse_second_session_before_it_flushes(session: Session, instance: object) -> None:
    ours = _current.get()
    if ours and session is not ours.session:
        with suppress(sa.exc.UnboundExecutionError):
            if session.get_bind(type(instance)) is ours.database.engine:
                ours._refuse_escape("A second Session")


@sa.event.listens_for(sa.Engine, "handle_error")
def _notice_lost_transaction(context: sa.engine.ExceptionContext) -> None:
    """A deadlock on MySQL rolls back everything, and later statements begin anew in silence."""
    ours, on_savepoint = _current.get(), ("ROLLBACK TO SAVEPOINT", "RELEASE SAVEPOINT")
    is_ours = ours and context.connection is ours.link.connection
    if ours and is_ours and (context.statement or "").startswith(on_savepoint):
        ours._doom = ours._doom or RuntimeError(
            "The database ended the transaction early, as it does after a deadlock or DDL."
        )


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
