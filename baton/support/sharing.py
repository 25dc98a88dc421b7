"""Process-wide state that several open sessions share."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def reference_counted(function: Callable[P, AbstractContextManager[T]]) -> Callable[P, AbstractContextManager[T]]:
    """Makes overlapping uses of a context manager share one, whatever the order in which they end.

    The first use enters it, with that use's arguments. The last to end exits it, with that use's exception, if any.
    """
    lock = threading.RLock()
    stack = ExitStack()
    users = 0
    value: Any = None

    @functools.wraps(function)
    @contextmanager
    def shared(*arguments: P.args, **options: P.kwargs) -> Iterator[T]:
        nonlocal users, value
        with lock:
            if users == 0:
                value = stack.enter_context(function(*arguments, **options))
            users += 1
        with ExitStack() as this_use:
            this_use.push(release)
            yield value

    def release(*exception: Any) -> None:
        nonlocal users
        with lock:
            users -= 1
            if users == 0:
                stack.__exit__(*exception)

    return shared
