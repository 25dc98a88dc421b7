"""One command on every node: the first runs Ray's head and the controller, and the others lend their devices."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from baton.config.schema import Config
from baton.config.secrets import SecretFilter
from baton.controller.cluster import env_vars, forking
from baton.controller.cluster.launchers import detect
from baton.controller.cluster.rendezvous import as_head, lend_devices
from baton.errors import BatonError
from baton.support.sharing import reference_counted

Connect = Callable[[], AbstractContextManager[None]]  # holds a connection to Ray


@contextmanager
def on_first_node(config: Config, starts_actors: bool = True) -> Iterator[Connect]:
    """Sets the first node's process up as the controller, and puts it back afterwards. Uses may overlap.

    On any other node this lends the node's devices until the run ends, and then raises SystemExit.
    """
    try:
        launch = detect(os.environ)
        joins_existing = bool(os.environ.get("RAY_ADDRESS"))
        if launch.local_rank or (launch.node and joins_existing):
            raise SystemExit(0)  # the launcher goes on waiting for the process that does the work
        with ExitStack() as stack:
            stack.enter_context(env_vars.with_defaults())
            if launch.node:
                raise SystemExit(lend_devices(config.cluster, launch))
            head = None
            if launch.nodes > 1 and not joins_existing:
                head = stack.enter_context(as_head(config.cluster, launch))
            stack.enter_context(_rare_collections())
            stack.enter_context(env_vars.as_in_workers(config))
            if starts_actors:
                stack.enter_context(forking.warming_up(config))
            from baton.controller.cluster import ray_runtime

            yield head.connected if head else ray_runtime.connected
    except BatonError as error:  # it may quote a traceback from the user's code
        hide = SecretFilter(config)
        error.args = tuple(map(hide, error.args))
        raise


@reference_counted
@contextmanager
def _rare_collections() -> Iterator[None]:
    """Runs the garbage collector less often, since a large batch is tens of thousands of live objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(20_000)
    try:
        yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
