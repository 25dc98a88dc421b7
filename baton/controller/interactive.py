"""Opening and closing a session that the user drives, as in a notebook."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from baton.config.schema import Config
from baton.controller.cluster import env_vars
from baton.controller.cluster.launch import on_first_node
from baton.errors import BatonError, ConfigError, StepRefused
from baton.support.imports import heavy_imports
from baton.support.sharing import reference_counted

if TYPE_CHECKING:
    from baton.controller.run import Run

_open_folders: set[Path] = set()


@contextmanager
def open_interactively(config: Config) -> Iterator[Run]:
    with ExitStack() as stack:
        stack.enter_context(_only_session_of(Path(config.output_dir).resolve()))
        connect = stack.enter_context(on_first_node(config))
        with heavy_imports():
            from baton.controller.opening import recording, running
            from baton.controller.outputs.console import Console
            from baton.controller.preflight.readiness import ready
        console = Console()
        with env_vars.no_progress_bars():
            checked = stack.enter_context(ready(config, connect, console))
        recorder = stack.enter_context(recording(checked, console))
        run = stack.enter_context(running(checked, recorder))
        stack.enter_context(_sigterm_as_interrupt())
        with run.loop.stopping_on_signals():
            run.resume()
            run.evaluate_if_due()
        try:
            yield run
        except BaseException:
            with suppress(BatonError):  # the user's own exception matters more
                _leave(run, export=False)
            raise
        _leave(run, export=True)
        if run.version:
            console.say(f"Model: {recorder.folder.model}")
        console.say(f"MLflow: {recorder.tracker.how_to_open()}")


def close_at_exit(session: ExitStack) -> None:
    """For a script that ends without closing. `atexit` is too late: by then no thread pool takes work."""
    threading._register_atexit(session.close)  # type: ignore[attr-defined]


@reference_counted
@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """So that a job that is pre-empted between two verbs unwinds and saves. A handler of the user's own stays."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        with suppress(ValueError):  # the session is being closed on another thread
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _only_session_of(folder: Path) -> Iterator[None]:
    """Running a notebook's cell twice is the usual cause."""
    if folder in _open_folders:
        raise ConfigError(f"output_dir: a session in this process has {folder} open. Call its close() first.")
    _open_folders.add(folder)
    try:
        yield
    finally:
        _open_folders.discard(folder)


def _leave(run: Run, export: bool) -> None:
    with run.loop.stopping_on_signals():
        try:
            run.wait_for_save()
            unsaved = run.drop_unsavable_state()
            if run.step and run.step.update:
                run.end_step()
            if run.config.checkpoint.every and (run.version or run.state) and run.can_save:
                run.save_now()
            if export and run.version and run.can_save:
                run.finish()
            if not run.can_save:
                raise BatonError("The session was closed without saving or exporting, because of the error before.")
            if unsaved:
                raise StepRefused(f"{unsaved}\nThe session was closed and saved with its state as it was before.")
        finally:
            run.keep_episodes_readable()
