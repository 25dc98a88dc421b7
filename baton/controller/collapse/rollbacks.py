"""Going back to the last healthy checkpoint, and remembering which steps' batches are skipped from then on."""

from __future__ import annotations

import shlex
from dataclasses import replace

from baton.config.schema import Config
from baton.controller.checkpoints.store import Checkpoint, Checkpoints
from baton.controller.collapse.signs import Alarm
from baton.controller.outputs.recorder import Recorder
from baton.errors import BatonError, one_line


class Rollbacks:
    """Its record is in run.json at once, and in every later checkpoint, for a run that loses its folder."""

    def __init__(self, config: Config, recorder: Recorder, checkpoints: Checkpoints) -> None:
        self._config = config
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._count = 0
        self._skipped: list[int] = []

    def restore(self, start: Checkpoint) -> Checkpoint:
        """Returns `start`, with the rollbacks that were made after it was saved."""
        state = self._recorder.folder.state()
        self._count = max(start.rollbacks, state.get("rollbacks", 0))
        self._skipped = sorted({*start.skipped_steps, *state.get("skipped_steps", [])})
        return replace(start, rollbacks=self._count, skipped_steps=self._skipped)

    def go_back(self, collapse: Alarm, kept: list[int]) -> None:
        """Makes the last healthy one of the `kept` checkpoints the newest. Raises BatonError if the run must end."""
        most = self._config.health.max_rollbacks
        healthy = self._last_healthy(collapse, kept)
        if healthy is None:
            raise BatonError(
                f"{collapse.message}\nNo checkpoint from before step {collapse.suspects[0]} is left to go back to. "
                "Start again in another output_dir, or set health.max_rollbacks: 0 to go on as it is."
            )
        place = f"the checkpoint of step {healthy}" if healthy else "the start"
        if self._count >= most:
            self._remove_after(healthy)
            raise BatonError(
                f"The run has collapsed again, and health.max_rollbacks ({most}) is used up. {collapse.message}\n"
                f"Change that and run again: it goes on from {place}."
            )
        self._count += 1
        self._skipped = sorted({*self._skipped, *collapse.suspects})
        self._recorder.folder.update_state(rollbacks=self._count, skipped_steps=self._skipped)
        self._remove_after(healthy)
        first, last = collapse.suspects[0], collapse.suspects[-1]
        batches = f"the batch of step {last}" if first == last else f"the batches of steps {first} to {last}"
        self._recorder.event(
            "rollback", f"Going back to {place}, and skipping {batches} (rollback {self._count} of {most})."
        )

    def advice(self, collapse: Alarm, kept: list[int]) -> str:
        """For a run that may not go back by itself."""
        if healthy := self._last_healthy(collapse, kept):
            command = shlex.join(["baton", "export", self._config.output_dir, "--step", str(healthy), "-o", "healthy"])
            return f"The last healthy checkpoint, of step {healthy}, stays. For its model: {command}"
        return "There is no checkpoint from before that. If the model does not recover, start in another output_dir."

    def _last_healthy(self, collapse: Alarm, kept: list[int]) -> int | None:
        """0 is the start, which counts only if no checkpoint was due before the collapse."""
        first, every = collapse.suspects[0], self._config.checkpoint.every
        return max((step for step in kept if step < first), default=0 if every is None or first <= every else None)

    def _remove_after(self, step: int) -> None:
        self._recorder.folder.update_state(saved=step)
        try:
            self._checkpoints.remove_after(step)
        except Exception as error:  # each file system has its own
            raise BatonError(
                f"The run has collapsed, and its checkpoints after step {step} could not be removed. Delete them, "
                f"and run again. {one_line(error)}"
            ) from None
