"""What is particular to a config with `tasks`: the keys that they share, their weights, and naming their keys."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from baton.config.schema import Config, RewardConfig, TaskConfig
from baton.config.tree import KeyPath

MAX_NAMES = 256  # of tasks, and of one task's held-out sets
OWN_SECTIONS = ("data", "rewards", "rollout", "eval")  # those that a task can have

_SHARED_BECAUSE = {
    "all tasks are sampled by the same replicas": (
        "rollout.engine rollout.replicas rollout.tensor_parallel rollout.pipeline_parallel rollout.engine_args "
        "rollout.keep_cache rollout.max_concurrent_episodes rollout.http rollout.http_host rollout.api_key"
    ),
    "the trainer computes a batch's log-probs in one way": "rollout.temperature rollout.top_p rollout.top_k",
    "it becomes part of the exported model's template": "data.chat_template_kwargs",
    "all tasks are evaluated together": "eval.every",
}
SHARED_KEYS = {name: reason for reason, names in _SHARED_BECAUSE.items() for name in names.split()}


def without_task(path: KeyPath) -> KeyPath:
    """A task's key as an ordinary config has it: `tasks.math.data.train` is `data.train`."""
    return path[2:] if len(path) > 2 and path[0] == "tasks" and path[2] in OWN_SECTIONS else path


def is_about_own_key(message: str) -> bool:
    """Whether it starts with a key that may differ between tasks."""
    found = re.match(r"(\w+)(\.\w+)?", message)
    return found is not None and found[1] in OWN_SECTIONS and found[0] not in SHARED_KEYS


def in_task(task: str | None, message: str) -> str:
    """A message that was written for a config without tasks, with the task that it is about."""
    if task is None:
        return message
    if message.startswith("Warning: "):
        return f"Warning: {in_task(task, message.removeprefix('Warning: '))}"
    return f"tasks.{task}.{message}" if is_about_own_key(message) else f"tasks.{task}: {message}"


def weight_at(task: TaskConfig, step: int) -> float:
    """A schedule is linear between its steps, and level before the first and after the last."""
    if not isinstance(task.weight, dict):
        return task.weight
    points = sorted(task.weight.items())
    for (start, first), (end, last) in pairwise(points):
        if start <= step < end:
            return first + (last - first) * (step - start) / (end - start)
    return points[0][1] if step < points[0][0] else points[-1][1]


def is_ever_drawn(task: TaskConfig) -> bool:
    return any(_weights(task))


def rewards_by_key(config: Config) -> dict[str, RewardConfig]:
    """Those of all the tasks. A reward's place in this is its index in the run."""
    return {
        in_task(name, f"rewards.{place}"): reward
        for name, view in config.by_task().items()
        for place, reward in enumerate(view.rewards)
    }


def reward_models(config: Config) -> dict[int, dict[str, Any]]:
    """The `args` of each reward model that needs an actor, by its index in the run. Equal ones share the first's."""
    models: dict[int, dict[str, Any]] = {}
    for index, reward in enumerate(rewards_by_key(config).values()):
        if reward.fn == "reward_model" and reward.args not in models.values():
            models[index] = reward.args
    return models


def broken_by_tasks(config: Config) -> Iterator[str]:
    if config.data.train or config.data.eval is not None:
        yield "data: with `tasks`, each task names its own rows. Move data.train and data.eval under a task."
    if config.rewards:
        yield "rewards: with `tasks`, each task names its own. Move them under each task that they score."
    yield from broken_by_names("tasks", config.tasks)
    for name, task in config.tasks.items():
        for section in ("data", "rollout", "eval"):
            for key in (f"{section}.{leaf}" for leaf in getattr(task, section)):
                if key in SHARED_KEYS:
                    yield f"tasks.{name}.{key}: this cannot differ by task, as {SHARED_KEYS[key]}. Set {key} instead."
    yield from _broken_by_weights(config.tasks)


def broken_by_names(key: str, named: dict[str, Any]) -> Iterator[str]:
    """They become parts of metrics' names, and of overrides."""
    if len(named) > MAX_NAMES:
        yield f"{key}: there may be at most {MAX_NAMES}, and there are {len(named):,}."
    for name in named:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
            yield f"{key}: {name!r:.80} cannot be a name. Use up to 64 letters and digits, with _ or - between them."


def _broken_by_weights(tasks: dict[str, TaskConfig]) -> Iterator[str]:
    schedules = {name: task.weight for name, task in tasks.items() if isinstance(task.weight, dict)}
    wrong = [name for name, task in tasks.items() if min(_weights(task), default=-1) < 0]
    wrong += [name for name, schedule in schedules.items() if min(schedule, default=0) < 0]
    for name in dict.fromkeys(wrong):
        yield f"tasks.{name}.weight: expected 0 or more, or such weights by step, as in {{1: 3, 200: 0.5}}."
    if wrong:
        return
    for step in sorted({1, *(step for schedule in schedules.values() for step in schedule if step)}):
        if not any(weight_at(task, step) for task in tasks.values()):
            yield f"tasks: every weight is 0 at step {step}, so there would be nothing to draw."
            return


def _weights(task: TaskConfig) -> list[float]:
    return list(task.weight.values()) if isinstance(task.weight, dict) else [task.weight]
