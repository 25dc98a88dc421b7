"""`baton.Session`: the verbs of a training step.

Importing this module loads neither Ray nor transformers, because a session sets their variables first.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.config.schema import INTERACTIVE
from baton.controller.step.episodes import EpisodeView
from baton.controller.step.pending import Group, Groups, Pending
from baton.controller.step.state import as_metrics
from baton.errors import RolledBack, StepFailed, StepRefused
from baton.types import Code, Message, Metrics, Row

if TYPE_CHECKING:
    from baton.controller.run import Run
    from baton.controller.step.work import Step

Episodes = Iterable[EpisodeView] | Iterable[Iterable[EpisodeView]]


class Session:
    """A running model that you can sample from and train.

    `baton.train` passes one to your step function. In a notebook, open your own and close it, or use `with`:

        with baton.Session("task.yaml") as session:
            for _ in range(10):
                session.train(session.sample(session.draw()))

    It takes the same arguments as `baton.train`, and resumes the run in `output_dir` in the same way. If a trainer is
    lost, the session goes back to its last checkpoint and the verb raises RolledBack. It can then be used again. With
    `health.max_rollbacks`, the same happens when the run collapses.
    """

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> None:
        from baton.config.load import load_config
        from baton.controller.interactive import close_at_exit, open_interactively

        loaded = load_config(config, overrides, extra={"train": {"step": INTERACTIVE}}, needs_data=False)
        with ExitStack() as stack:
            self._attach(stack.enter_context(open_interactively(loaded)))
            self._resources = stack.pop_all()
        close_at_exit(self._resources)

    @property
    def step(self) -> int:
        """The number of the step in progress, counting from 1. Between two steps, that of the last one."""
        return self._run.step.number if self._run.step else self._run.version

    @property
    def state(self) -> dict[str, Any]:
        """Yours to fill with what JSON can hold. It is saved with each checkpoint, and restored with it."""
        return self._run.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if not isinstance(state, dict):
            raise StepRefused(f"session.state must be a dict, not {type(state).__name__}.")
        self._run.state = state

    def draw(self, count: int | None = None) -> list[Row]:
        """The next rows of `data.train` in the seeded order: `count` of them, or `train.prompts_per_step`.

        With `tasks` they are drawn by weight, and each has its task's name in the column `task`.
        """
        with self._verb():
            self._untrained_step()
            return self._run.draw(count)

    def sample(self, rows: Iterable[Row], generations: int | None = None, *, task: str | None = None) -> Groups:
        """A group of scored episodes for each row, in order. The rows may be drawn, changed or your own.

        With `tasks`, a row of your own names its task in the column `task`, unless `task` names one for all the rows.
        """
        with self._verb():
            return self._untrained_step().sample(rows, generations, task)

    def submit(self, rows: Iterable[Row], generations: int | None = None, *, task: str | None = None) -> Pending:
        """Starts the same as `sample`, without waiting. Call `result()` on what it returns, or await that."""

        def collect() -> Groups:
            with self._verb():
                return self._untrained_step().collect(submission)

        def finished(known: set[int]) -> dict[int, Group]:
            with self._verb():
                return self._untrained_step().finished(submission, known)

        with self._verb():
            submission = self._untrained_step().submit(rows, generations, task)
        return Pending(collect, finished)

    def episode(
        self, messages: Sequence[Message] | Row, tools: list[dict[str, Any]] | None = None, *, task: str | None = None
    ) -> EpisodeView:
        """An episode from a given conversation, or from a row as `sft` reads it. The assistant's tokens are trained."""
        with self._verb():
            return self._untrained_step().episode(messages, tools, task)

    def logprobs(self, episodes: Episodes, model: str = "policy", *, temperature: float | None = None) -> list[Any]:
        """For each episode, an array over its trained tokens, under the `policy`, the `reference` or the `teacher`.

        Groups give a list for each group. They are as in a policy-gradient loss: at `rollout.temperature`, and over the
        tokens that `top_p` and `top_k` kept. With a `temperature` they are over the whole vocabulary, and so they are,
        at temperature 1, if no episode was sampled.
        """
        with self._verb():
            return (self._run.step or self._untrained_step()).logprobs(episodes, model, temperature)

    def train(self, episodes: Episodes, advantages: Any = None, loss: Code | None = None, **columns: Any) -> Metrics:
        """Makes the step's update from groups or a flat list, and returns its metrics.

        With only `episodes`, it is the config's algorithm. `advantages` and each column have, for each episode, a
        number or an array over its trained tokens. `loss` is a built-in name, or a function that asks by name for its
        inputs and for columns, and returns a loss for each token. The normaliser is the config's.
        """
        with self._verb():
            return self._untrained_step().train(episodes, advantages, loss, columns)

    def train_ahead(self, episodes: Episodes, advantages: Any = None, loss: Code | None = None, **columns: Any) -> None:
        """Lets the trainers start on some whole groups, and returns at once. It takes the arguments of `train`.

        The step must still pass these episodes to `train`, which alone decides the update. Where it agrees with what
        was given here, the work is not done again. Without `train.overlap` this only checks its arguments.
        """
        with self._verb():
            self._untrained_step().train_ahead(episodes, advantages, loss, columns)

    def evaluate(self) -> Metrics:
        """Measures the current weights on `data.eval`, records the figures and returns them."""
        with self._verb():
            return self._run.evaluate()

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds numbers to this step's metrics: in the run folder, the report and MLflow."""
        with self._verb():
            self._run.logged |= as_metrics(metrics)

    def save(self) -> None:
        """Saves a checkpoint, and waits until it is whole. A step function's is saved when the step ends."""
        with self._verb():
            if self._run.is_interactive:
                self._end_trained_step()
                self._run.save_now()
            else:
                self._run.wants_save = True

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Writes the current weights as a folder that `from_pretrained` loads, and returns its path."""
        target = Path(path).expanduser().absolute()
        with self._verb():
            self._run.export(target)
        return target

    def stop(self) -> None:
        """In a step function, makes this step the last. A session of your own is closed."""
        if self._run.is_interactive:
            return self.close()
        with self._verb():
            self._run.wants_stop = True

    def close(self) -> None:
        """Saves and exports what has been trained, and ends the workers. Episodes that you hold stay readable."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: Any) -> None:
        if not self._run.is_interactive:
            raise StepRefused("baton.train closes this session itself. To end the run, call session.stop().")
        self._is_closed = True
        self._resources.__exit__(*exception)

    @classmethod
    def _driven_by_the_loop(cls, run: Run) -> Session:
        session = cls.__new__(cls)
        session._attach(run)
        return session

    def _attach(self, run: Run) -> None:
        self._run = run
        self._is_closed = not run.is_interactive
        self._verbs_running: list[None] = []  # a count; a list, because an async step changes it from several threads

    @contextmanager
    def _in_step_function(self) -> Iterator[None]:
        """A signal interrupts the user's own code, as long as the step has not changed the weights."""
        run = self._run
        run.loop.may_interrupt = lambda: not (self._verbs_running or run.calls.postpone_stop)
        self._is_closed = False
        try:
            yield
        except StepFailed:
            run.calls.check()  # the user's code may have wrapped a rollback in an exception of its own
            raise
        finally:
            run.loop.may_interrupt = lambda: False
            self._is_closed = True

    @contextmanager
    def _verb(self) -> Iterator[None]:
        if self._is_closed:
            raise StepRefused(
                "This session is closed."
                if self._run.is_interactive
                else "This session is from an earlier run, or is used between two steps. To carry a submit() into "
                "the next step, keep what it returns in session.state."
            )
        run = self._run
        self._verbs_running.append(None)
        try:
            if not run.is_interactive:
                run.calls.check()
                yield
                return
            with run.loop.stopping_on_signals(final=False):
                try:
                    run.calls.check()
                    yield
                except RolledBack:
                    run.resume()
                    raise
                finally:
                    run.calls.postpone_stop = False
                if run.loop.signalled:  # the verb could not be cut short, but the caller's loop should still end
                    raise KeyboardInterrupt
        finally:
            self._verbs_running.pop()

    def _untrained_step(self) -> Step:
        """In a session of the user's own, the first work after an update begins the next step."""
        if self._run.is_interactive:
            self._end_trained_step()
        return self._run.step or self._run.begin_step()

    def _end_trained_step(self) -> None:
        if self._run.step and self._run.step.update:
            self._run.end_step()
