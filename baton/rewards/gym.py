"""The `reasoning_gym` reward: each data set's own scorer. Those that evaluate text as Python run in a sandbox."""

import functools
import inspect
import json
import pickle
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from baton.errors import nearest
from baton.models.text.messages import BadRow, parse_cell
from baton.models.text.thinking import final_text
from baton.rewards import gym_scoring
from baton.rewards.sandboxed import SandboxedReward
from baton.sandbox import Outcome, SandboxError
from baton.sandbox.background import Background, module_files
from baton.support.extras import require
from baton.types import Row

_EVALUATES = re.compile(r"\b(eval|exec)\(|parse_expr|sympify")
_IMPORT_SECONDS = 600
_FLAWS = {
    "game_of_life_halting": "gives any answer full marks",
    "puzzle24": "accepts any four numbers that make 24, not only the question's",
}


@dataclass(kw_only=True)
class ReasoningGym(SandboxedReward):
    """The score that reasoning-gym gives the text in the reply's last <answer> tags, or else the whole reply."""

    memory_gb: float = 2.0  # the package imports matplotlib and sympy

    def __post_init__(self) -> None:
        super().__post_init__()
        self._server: Background | None = None  # it is kept, since the import takes seconds
        self._is_checked = False

    def __call__(self, completion: str, row: Row) -> float | None:
        try:
            job = _job_for(row)
        except BadRow:  # the row was named before the run
            return None
        answer = answer_in(completion)
        if not answer:
            return 0.0
        if needs_sandbox(job["name"]):
            return self._score_in_sandbox(job | {"answer": answer})
        return gym_scoring.score(**job, answer=answer)

    def check_run(self, columns: Collection[str], key: str) -> None:
        require("reasoning_gym", "reasoning-gym", f"{key}.fn")

    def remark_on(self, name: str, row: Row, key: str) -> str | None:
        try:
            dataset = _job_for(row)["name"]
        except BadRow as problem:
            return f"'{name}' gives the row no score, since {str(problem).rstrip('.')}."
        if needs_sandbox(dataset) and not self._is_checked:
            self.check(f"{key}.args")
            self._is_checked = True
        if dataset in _FLAWS:
            return f"beware that reasoning-gym 0.1.25's scorer of {dataset} {_FLAWS[dataset]}."
        if not needs_sandbox(dataset):
            return None
        where = "in a sandbox" if self.isolate else "with no isolation"
        return f"the scorer of {dataset} evaluates text as Python, so '{name}' runs it {where}."

    def _score_in_sandbox(self, job: dict[str, Any]) -> float:
        if self._server is None:
            source = f"from {gym_scoring.__name__} import serve; serve()"
            self._server = Background(replace(self, timeout=1e6), source, files=module_files(gym_scoring.__name__))
            self._server.channel.settimeout(_IMPORT_SECONDS)
            if self._next_line() != "ready":
                outcome = self._end()
                cause = outcome.stderr[-1000:] or f"It passed its {outcome.limit} limit."
                raise SandboxError(f"reasoning-gym could not be imported in the sandbox. {cause}")
        try:
            seconds = min(self.timeout, self.seconds_for_a_call / 2)
            self._server.channel.sendall(pickle.dumps((job, seconds)))  # what comes back is only ever read as JSON
            score, error = json.loads(self._next_line())
        except (OSError, ValueError):
            outcome = self._end()
            if outcome.limit in ("memory", "output", "disk"):
                return 0.0
            raise SandboxError(f"The sandbox of reasoning-gym's scorers ended. {outcome.stderr[-1000:]}") from None
        if error:
            raise ValueError(f"reasoning-gym's scorer failed. {error}")
        return float(score)

    def _next_line(self) -> str:
        assert self._server
        with self._server.channel.makefile() as lines:
            return lines.readline(1 << 16).strip()

    def _end(self) -> Outcome:
        assert self._server
        server, self._server = self._server, None
        return server.end()


def answer_in(reply: str) -> str:
    text = final_text(reply)
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" not in before:
        return before.strip()
    return (before if closed else text).rpartition("<answer>")[2].strip()


@functools.cache
def needs_sandbox(name: str) -> bool:
    """Whether the module of the data set's scorer evaluates any text. The installed source is asked, not a list."""
    from reasoning_gym.factory import DATASETS

    module = sys.modules[DATASETS[name][0].score_answer.__module__]
    return _EVALUATES.search(inspect.getsource(module)) is not None


def _job_for(row: Row) -> dict[str, Any]:
    """Rows that were saved to a file may hold their objects as JSON text."""
    from reasoning_gym.factory import DATASETS

    metadata, options = (
        parse_cell(cell, f"its '{name}'") if isinstance(cell := row.get(name) or {}, str) else cell
        for name in ("metadata", "options")
    )
    name = metadata.get("source_dataset") if isinstance(metadata, dict) else None
    if not isinstance(name, str) or "answer" not in row or not isinstance(options, dict):
        raise BadRow("it lacks the 'answer' or the 'metadata.source_dataset' of reasoning-gym's rows")
    if name not in DATASETS:
        raise BadRow(f"reasoning-gym has no data set '{name:.40}'.{nearest(name, DATASETS)}".rstrip("?"))
    entry = {"question": row.get("question"), "answer": row["answer"], "metadata": metadata}
    return {"name": name, "options": json.dumps(options), "entry": entry}
