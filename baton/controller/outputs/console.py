"""What the terminal shows: a progress bar, or one plain line per step when the output is piped."""

import os
import re
import sys
from typing import Any

from tqdm import tqdm

from baton.errors import printable
from baton.types import Metrics

_MOST_TASKS_IN_A_LINE = 4


class Console:
    """Everything that the controller prints goes through one, so that no message breaks the progress bar."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._pace = 0.0  # seconds per step, smoothed

    def say(self, message: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(printable(message).encode(encoding, "replace").decode(encoding), file=sys.stdout)
        sys.stdout.flush()

    def sample(self, label: str, prompt: str, answer: str) -> None:
        self.say(f"{label}: {_shortened(prompt)!r} -> {_shortened(answer)!r}")

    def evaluation(self, subject: str, metrics: Metrics) -> None:
        """`subject` is such as "at step 3"."""
        parts = [found[1] for name in metrics if (found := re.fullmatch(r"eval/(.+)/endings/stop", name))]
        if "eval/reward/mean" in metrics:
            self.say(f"Held-out reward {subject}: {_figure(metrics, 'eval/reward/mean')}{_shortfall(metrics, 'eval/')}")
        for name in metrics:
            if found := re.fullmatch(r"eval/pass_at_(\d+)/mean", name):
                self.say(f"  pass@{found[1]}: {_figure(metrics, name)}")
        for part in parts:
            if (name := f"eval/{part}/reward/mean") in metrics:
                self.say(f"  {part}: {_figure(metrics, name)}{_shortfall(metrics, f'eval/{part}/')}")
        for measure, words in (("loss", "loss"), ("teacher_kl", "KL to the teacher")):
            if f"eval/{measure}" in metrics:
                self.say(f"Held-out {words} {subject}: {_figure(metrics, f'eval/{measure}')}")
                for name in metrics:
                    if found := re.fullmatch(rf"(eval/(.+)/{measure})/stderr", name):
                        self.say(f"  {found[2]}: {_figure(metrics, found[1])}")

    def step(self, metrics: Metrics, total: int | None) -> None:
        """A session that the user drives has no `total`."""
        step = int(metrics["step"])
        seconds = metrics["time/step"]
        status = f"{_headline(metrics)} | {seconds:.1f} s/step | {metrics['tokens/per_second']:.0f} tokens/s"
        if total is None:
            return self.say(f"step {step} | {status}")
        self._pace = 0.7 * self._pace + 0.3 * seconds if self._pace else seconds
        status += f" | {tqdm.format_interval(self._pace * (total - step))} left"
        if not sys.stdout.isatty() or not os.get_terminal_size().lines:  # a terminal with no size would show no bar
            return self.say(f"step {step}/{total} | {status}")
        if self._bar is None:
            self._bar = tqdm(
                total=total, file=sys.stdout, bar_format="step {n}/{total} |{bar}| {desc}", dynamic_ncols=True
            )
        self._bar.n = step
        self._bar.set_description_str(status)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _figure(metrics: Metrics, mean: str) -> str:
    return f"{metrics[mean]:.3f} (standard error {metrics[mean.removesuffix('/mean') + '/stderr']:.3f})"


def _headline(metrics: Metrics) -> str:
    figures = []
    if "reward/mean" in metrics:
        figures.append(f"reward {metrics['reward/mean']:.3f}{_shortfall(metrics)}")
    by_task = [found for name in metrics if (found := re.fullmatch(r"tasks/([^/]+)/reward/mean", name))]
    if 0 < len(by_task) <= _MOST_TASKS_IN_A_LINE:
        figures.append(", ".join(f"{found[1]} {metrics[found[0]]:.3f}" for found in by_task))
    if "teacher_kl" in metrics:
        figures.append(f"KL to the teacher {metrics['teacher_kl']:.3f}")
    return " | ".join(figures) or f"loss {metrics['loss']:.3f}"


def _shortfall(metrics: Metrics, prefix: str = "") -> str:
    """A mean that leaves out the episodes that went worst must not be shown alone."""
    failed, unscored = (int(metrics.get(f"{prefix}episodes/{name}", 0)) for name in ("errors", "unscored"))
    counts = [f"{count} {word}" for count, word in ((failed, "failed"), (unscored, "unscored")) if count]
    return f" (of {metrics[f'{prefix}episodes/count']:.0f} episodes, {' and '.join(counts)})" if counts else ""


def _shortened(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:75]} ... {text[-75:]}"
