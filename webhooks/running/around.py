"""The ``@hooks.around`` functions, which wrap users' code inside its transaction."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..errors import ConfigurationError
from ..model.events import Event
from ..store.transaction import Transaction

Around = Callable[[Event, str], Iterator[object]]


class Arounds:
    """One blueprint's functions. The first to be registered is the outermost."""

    def __init__(self) -> None:
        self._functions: tuple[Around, ...] = ()

    def add(self, function: Around) -> None:
        if not callable(function) or not any(
            inspect.isgeneratorfunction(each) for each in (function, type(function).__call__)
        ):
            raise ConfigurationError(
                "around() needs a generator function that yields once, with no async and no "
                f"@contextmanager, not {function!r}."
            )
        try:
            inspect.signature(function, follow_wrapped=False).bind("event", "handler_name")
        except TypeError:
            raise ConfigurationError(
                f"The around function {_name_of(function)} must take (event, handler_name)."
            ) from None
        if function not in self._functions:  # an application factory may run many times
            self._functions = (*self._functions, function)

    @contextmanager
    def wrapping(self, transaction: Transaction, event: Event, name: str) -> Iterator[None]:
        """Run the block, which calls the handler or reply ``name``, inside every function."""
        with ExitStack() as stack:
            for function in self._functions:
                stack.enter_context(_inside(function, transaction, event, name))
            yield


@contextmanager
def _inside(function: Around, transaction: Transaction, event: Event, name: str) -> Iterator[None]:
    steps = function(event, name)
    try:
        next(steps)
    except StopIteration:
        raise RuntimeError(
            f"The around function {_name_of(function)} returned without yielding, so {name!r} "
            "did not run. It must yield once on every path."
        ) from None
    assert inspect.isgenerator(steps)
    try:
        # End the function's savepoint, or the handler's rollback() would undo what it has set.
        transaction.commit_session()
        yield
        # Pending writes must reach the database before the function undoes its choices.
        transaction.commit_session()
    except BaseException as error:
        # After a failed statement or flush, the function's own clean-up would be refused.
        with suppress(Exception):
            transaction.session.rollback()
        with suppress(StopIteration):  # it caught the error, which is raised all the same
            steps.throw(error)
        steps.close()
        raise
    with suppress(StopIteration):
        next(steps)
        steps.close()
        raise RuntimeError(f"The around function {_name_of(function)} yielded twice.")


def _name_of(function: Around) -> str:
    return repr(getattr(function, "__name__", function))
