"""What the terminal shows: a progress bar, or one plain line per step when the output is piped."""

import os
import re
import sys
from typing import Any

from tqdm import tqdm

from baton.errors import printable
from baton.types import Metrics


class Console:
    def __init__(self) -> None:
        self._bar: Any = None
        self._pace = 0.0  # seconds per step, smoothed

    def say(self, message: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(printable(message).encode(encoding, "replace").decode(encoding), file=sys.stdout)
        sys.stdout.flush()

    def sample(self, label: str, prompt: str, answer: str) -> None:
        self.say(f"{label}: {_shortened(prompt)!r} -> {_shortened(answer)!r}")

    def evaluation(self, label: str, metrics: Metrics) -> None:
        def figure(name: str) -> str:
            return f"{metrics[f'eval/{name}/mean']:.3f} (standard error {metrics[f'eval/{name}/stderr']:.3f})"

        sizes = [found[1] for name in metrics if (found := re.fullmatch(r"eval/pass_at_(\d+)/mean", name))]
        self.say(
            "\n".join(
                [
                    f"{label}: {figure('reward')}{_shortfall(metrics, 'eval/')}",
                    *(f"  pass@{k}: {figure(f'pass_at_{k}')}" for k in sizes),
                ]
            )
        )

    def step(self, metrics: Metrics, total: int) -> None:
        step, seconds = int(metrics["step"]), metrics["time/step"]
        self._pace = 0.7 * self._pace + 0.3 * seconds if self._pace else seconds
        status = (
            f"reward {metrics['reward/mean']:.3f}{_shortfall(metrics)} | {seconds:.1f} s/step"
            f" | {metrics['tokens/per_second']:.0f} tokens/s | {tqdm.format_interval(self._pace * (total - step))} left"
        )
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


def _shortfall(metrics: Metrics, prefix: str = "") -> str:
    """A mean that leaves out the episodes that went worst must not be shown alone."""
    failed, unscored = (int(metrics.get(f"{prefix}episodes/{name}", 0)) for name in ("errors", "unscored"))
    counts = [f"{count} {word}" for count, word in ((failed, "failed"), (unscored, "unscored")) if count]
    return f" (of {metrics[f'{prefix}episodes/count']:.0f} episodes, {' and '.join(counts)})" if counts else ""


def _shortened(text: str) -> str:
    return text if len(text) <= 160 else f"{text[:75]} ... {text[-75:]}"
