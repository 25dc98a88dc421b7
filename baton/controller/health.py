"""Noticing that a run is set up wrongly or is failing: what deserves a warning, and what ends it.

A run that works and then goes bad is for collapse/ to notice.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from baton.config.schema import Config
from baton.config.tasks import in_task
from baton.controller.checkpoints.best import Ranking
from baton.controller.schedule.dispatch import WorkerLost
from baton.errors import BatonError, ConfigError, WeightUpdateError, nearest
from baton.rewards.calling import reward_names
from baton.types import Batch, Episode, Metrics

_STEPS_BEFORE_WARNING = 3
_ALL_FLAT = (
    "Every group's rewards are equal, so there is nothing to learn from. Unless the task is solved, compare the reward "
    "with the answers in episodes/, or use easier prompts or larger groups."
)
_LOGPROBS_DIFFER = (
    "The sampler's and the trainer's log-probs differ widely on the same weights. Try model.dtype: float32 to see "
    "whether rounding is the cause."
)


class Health:
    """Watches one run's episodes, metrics and worker failures. Each warning is given once."""

    def __init__(
        self, config: Config, report: Callable[[str, str], None], has_collapsed: Callable[[], bool] = lambda: False
    ) -> None:
        """`report` takes an event's kind and its message."""
        self._has_collapsed = has_collapsed
        self._config = config
        self._views = config.by_task()
        self._report = report
        self._streaks: dict[str, int] = {}
        self._errors_in_a_row: Counter[str | None] = Counter()  # by task, or one that works would hide one that fails
        self._errors_seen = False
        self._unscored_agent_seen = False
        self._failed_tools: set[str] = set()
        self._informative: dict[tuple[str | None, str], bool] = {}  # by task and score: whether it was ever not 0
        self._notices: set[str] = set()
        self._batches = 0
        self._unchecked_ranking = Ranking.of(config.checkpoint)
        self._last_varied_step = 0  # in which some group's rewards differed
        self._restarts = 0
        self._furthest_step = 0
        self._raised: set[str] = set()  # workers that have raised since the run last got further

    def worker_lost(self, failure: WorkerLost, remedy: str) -> None:
        """Raises BatonError if the run should not go on."""
        most = self._config.cluster.max_restarts
        if failure.raised and failure.name in self._raised:
            raise BatonError(f"A restart did not help: {failure}")
        if self._restarts >= most:
            raise BatonError(f"cluster.max_restarts ({most}) is used up, and {failure}")
        if failure.raised:
            self._raised.add(failure.name)
        self._restarts += 1
        self._report("restart", f"{failure}\n{remedy} (restart {self._restarts} of {most}).")

    def replacing(self, failure: WorkerLost) -> None:
        """For an actor that can be replaced while the others go on."""
        self.worker_lost(failure, "Replacing it")

    def check_episodes(self, batch: Batch) -> None:
        sizes = Counter(episode.task for episode in batch.episodes)
        for episode in batch.episodes:
            if episode.is_given:
                continue
            rollout = self._views[episode.task].rollout
            in_a_row = self._errors_in_a_row[episode.task] + 1 if episode.error else 0
            self._errors_in_a_row[episode.task] = in_a_row
            if in_a_row >= min(rollout.max_errors_in_a_row, self._config.train.steps * sizes[episode.task]):
                raise BatonError(
                    f"{in_a_row} episodes in a row ended in an error. The last, on {_row_of(episode)}:\n{episode.error}"
                )
            if rollout.agent and not episode.scores and not episode.error and not self._unscored_agent_seen:
                self._unscored_agent_seen = True
                self._report(
                    "warning",
                    f"The agent gave no reward for an episode that ended with {episode.ending}, so that episode is "
                    "left out and not penalised. Have it catch the 400 and return a reward, or add one under rewards.",
                )
            if episode.error and not self._errors_seen:
                self._errors_seen = True
                self._report("episode_error", f"{_outcome_of_error(episode)}\n{episode.error}")
            self._check_tools(episode)
            for notice in episode.notices:
                if notice not in self._notices:
                    self._notices.add(notice)
                    self._report("warning", notice)
        self._check_scores(batch)

    def _check_tools(self, episode: Episode) -> None:
        for name in episode.tool_failures.keys() - self._failed_tools:
            self._failed_tools.add(name)
            self._report(
                "tool_error",
                f"The tool '{name}' failed on {_row_of(episode)}, and the model was sent the error. Further "
                f"failures are counted in tools/errors.\n{episode.tool_failures[name]}",
            )

    def _check_scores(self, batch: Batch) -> None:
        """Once, after the first few steps. `unfinished` is 0 when all is well."""
        self._batches += 1
        if self._batches > (due := min(_STEPS_BEFORE_WARNING, self._config.train.steps)):
            return
        for episode in batch.episodes:
            for name, score in episode.scores.items():
                self._informative[episode.task, name] = self._informative.get((episode.task, name)) or bool(score)
        if self._batches < due:
            return
        for task, view in self._views.items():
            rewards = view.rewards
            penalties = {name for name, reward in zip(reward_names(rewards), rewards) if reward.fn == "unfinished"}
            silent = {name for (owner, name), has_told in self._informative.items() if owner == task and not has_told}
            for name in sorted(silent - penalties):
                message = (
                    f"The reward '{name}' has given every episode so far 0 or no score, so it teaches nothing. Compare "
                    "what it looks for with the replies in episodes/."
                )
                self._report("warning", in_task(task, message))

    def check_ranking(self, metrics: Metrics, is_held_out: bool) -> None:
        """Looks for the metric that ranks checkpoints, in the first figures that should have it."""
        ranking = self._unchecked_ranking
        if ranking is None or ranking.is_held_out != is_held_out:
            return
        self._unchecked_ranking = None
        if ranking.metric in metrics:
            return
        source = "the evaluation" if is_held_out else f"step {metrics['step']}"
        problem = f"{ranking.key}: {source} has no metric '{ranking.metric}'.{nearest(ranking.metric, metrics)}"
        if metrics["step"] == 0 and not ranking.metric.startswith("eval/extras/"):  # a reward may report one later
            raise ConfigError(problem)
        self._report("warning", f"{problem} No checkpoint is the best until it appears.")

    def check_step(self, metrics: Metrics) -> None:
        """After a collapse, answers that are cut off or all wrong are its effects, and their advice would mislead."""
        metrics = defaultdict(float, metrics)  # a step that samples or scores nothing has fewer
        if metrics["step"] > self._furthest_step:
            self._furthest_step = int(metrics["step"])
            self._raised = set()
        if metrics["logprob_error/mean"] > (0.05 if self._config.model.dtype == "float32" else 0.5):
            raise WeightUpdateError(
                f"At step {metrics['step']} the sampler's log-probs are {metrics['logprob_error/mean']:.2f} from the "
                "trainer's on average, on what should be the same weights. That is too much to be rounding: a weight "
                "update did not take, or the engine computes another model. Try the other rollout.engine."
            )
        if metrics["update/skipped"] and (metrics["tokens/in_loss"] or not metrics["groups/dropped"]):
            why = "its gradient was not finite" if metrics["tokens/in_loss"] else "it had no token to train on"
            self._report("skipped_update", f"Step {metrics['step']} left the weights as they were: {why}.")
        if metrics["groups/flat"] < 1:
            self._last_varied_step = int(metrics["step"])
        could_replay = "experts/idle" in metrics and not self._config.algorithm.replay_routing
        remedy = " In a mixture of experts, algorithm.replay_routing removes much of it." if could_replay else ""
        symptoms: dict[str, bool] = {}
        for task in self._views:
            symptoms |= self._symptoms_of(task, metrics)
        symptoms[_LOGPROBS_DIFFER + remedy] = metrics["logprob_error/mean"] > 0.1
        for message, present in symptoms.items():
            streak = self._streaks.get(message, 0)
            if streak < _STEPS_BEFORE_WARNING:
                self._streaks[message] = streak + 1 if present and not self._has_collapsed() else 0
                if self._streaks[message] == _STEPS_BEFORE_WARNING:
                    self._report("warning", message + self._flat_since(message))

    def _symptoms_of(self, task: str | None, metrics: Metrics) -> dict[str, bool]:
        """Whether each is present. A step that has none of the task's episodes says nothing about it."""
        prefix = "" if task is None else f"tasks/{task}/"
        own = defaultdict(
            float, {name.removeprefix(prefix): v for name, v in metrics.items() if name.startswith(prefix)}
        )
        if task is not None and not own["episodes/count"]:
            return {}
        needs_spread = self._views[task].rollout.generations_per_prompt > 1 and "teacher_kl" not in metrics
        symptoms = {
            "Nearly every answer is cut off. Raise rollout.max_new_tokens or model.max_context.": (
                own["endings/length"] + own["endings/context_full"] > 0.9
            ),
            "Nearly every episode runs out of turns. Raise rollout.max_turns.": own["endings/max_turns"] > 0.9,
            "Every tool call fails. The errors are in the tool messages in episodes/.": (
                0 < own["tools/calls"] == own["tools/errors"]
            ),
            _ALL_FLAT: own["groups/flat"] == 1 and needs_spread,
        }
        return {in_task(task, message): present for message, present in symptoms.items()}

    def _flat_since(self, message: str) -> str:
        if message != _ALL_FLAT or not (step := self._last_varied_step):
            return ""
        return f" They differed until step {step}, so if the answers have got worse since then, lower train.lr."


def _row_of(episode: Episode) -> str:
    row = "a row of the step's own" if episode.row is None else f"row {episode.row}"
    return row if episode.task is None else f"{row} in the task '{episode.task}'"


def _outcome_of_error(episode: Episode) -> str:
    start = f"An episode on {_row_of(episode)} failed"
    end = "Further ones are counted in episodes/errors."
    if episode.error_reward is not None:
        return f"{start}, and gets rollout.error_reward. {end}"
    return (
        f"{start}, and is unscored: it is not in the mean reward, and nothing discourages what led to it. If that is "
        f"the model's doing, set rollout.error_reward. {end}"
    )
