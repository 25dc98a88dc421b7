"""The built-in steps. They use the same verbs as a user's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from baton.config.schema import Config
from baton.controller.session import Session
from baton.controller.step.episodes import EpisodeView


def built_in_step(config: Config) -> Callable[[Session], None]:
    if config.algorithm.name == "sft":
        return supervised
    if refills := config.algorithm.resolved().refills:
        return partial(with_dynamic_sampling, refills=refills)
    return on_policy


def on_policy(session: Session) -> None:
    session.train(session.sample(session.draw()))


def supervised(session: Session) -> None:
    session.train([session.episode(row) for row in session.draw()])


def with_dynamic_sampling(session: Session, refills: int) -> None:
    """DAPO: draws again, up to `refills` times, until a whole batch of groups has rewards that differ."""
    groups = session.sample(session.draw())
    wanted = len(groups)
    kept = _keep_varied(groups, wanted)
    for _ in range(refills):
        if kept == wanted:
            break
        count = math.ceil((wanted - kept) * len(groups) / max(kept, 1))  # as the share kept so far suggests
        groups += session.sample(session.draw(min(count, wanted)))
        kept = _keep_varied(groups, wanted)
    session.train(groups)


def _keep_varied(groups: list[list[EpisodeView]], wanted: int) -> int:
    """Drops all but the first `wanted` groups whose rewards differ. Returns how many are kept."""
    kept = 0
    for group in groups:
        rewards = [episode.reward for episode in group if episode.reward is not None]
        if len(rewards) < 2:
            reason = "unscored"
        elif len(set(rewards)) == 1:
            reason = "flat"
        elif kept == wanted:
            reason = "surplus"
        else:
            reason = None
            kept += 1
        for episode in group:
            episode.dropped = reason
    return kept
