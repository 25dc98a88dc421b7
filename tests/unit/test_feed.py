"""Which draws each step gets, with and without dynamic sampling."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import tiny

from baton.controller.data.draws import CheckedRows, PromptSource
from baton.controller.schedule.admission import Feed
from baton.types import Batch, Episode

ROWS = 1000


class Instant:
    """A dispatcher whose groups are flat on the given rows, or unscored on every fifth of those."""

    def __init__(self, flat):
        self.flat, self.version = flat, 0

    def submit(self, requests, min_version):
        assert min_version <= self.version  # or the step would wait for weights that only it can make
        episodes = [
            Episode(
                r.step,
                r.row,
                r.group,
                i,
                scores={"r": (0 if r.row % 5 else None) if r.row in self.flat else i},
                oldest_version=min_version,
            )
            for r in requests
            for i in r.indices
        ]
        done = asyncio.get_running_loop().create_future()
        done.set_result(Batch(requests[0].step, episodes, [e.row for e in episodes]))
        return done


def steps(flat, staleness, refills, first=1, position=0, last=12):
    algorithm = {"refills": refills, "max_staleness": staleness}
    config = tiny.config("m", rollout={"generations_per_prompt": 2}, train={"prompts_per_step": 4}, algorithm=algorithm)
    config.data.shuffle = False
    rows = CheckedRows(
        SimpleNamespace(take=lambda numbers: [{"prompt": "Hello"}] * len(numbers)), np.arange(ROWS), "", 1
    )

    async def main():
        dispatcher, found = Instant(flat), []
        feed = Feed(config, PromptSource(config, rows, position), dispatcher, first - 1)
        for step in range(first, last + 1):
            dispatcher.version = step - 1
            feed.admit(step, min(step + staleness, last))
            found.append((await feed.collect(step), feed.positions[step]))
        return found

    return asyncio.run(main())


@pytest.mark.parametrize("refills", [0, 1, 3])
@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_every_draw_is_trained_once_or_dropped_with_its_reason(share, staleness, refills):
    flat, drawn = set(np.flatnonzero(np.random.default_rng(0).random(ROWS) < share).tolist()), []
    for step, (batch, position) in enumerate(steps(flat, staleness, refills), 1):
        groups = batch.episodes[::2]
        drawn += [e.row for e in groups]
        assert drawn == list(range(position))
        assert batch.transcripts == [e.row for e in batch.episodes]
        assert [(e.step, e.group, e.index) for e in batch.episodes] == [
            (step, group, i) for group in range(len(groups)) for i in range(2)
        ]
        assert all(step - 1 - e.oldest_version <= staleness for e in groups)
        varied = [e.row for e in groups if e.row not in flat]
        why = {row: "flat" if row % 5 else "unscored" for row in flat} | dict.fromkeys(varied[4:], "surplus")
        reasons = [why.get(e.row) for e in groups]
        assert [e.dropped for e in groups] == (reasons if refills else [None] * 4)
        assert len(groups) <= 4 * (refills + 1)
        assert len(varied) >= 4 or len(groups) >= 4 + refills
        assert len(groups) == 4 or share


def test_a_resumed_feed_draws_what_the_first_would_have():
    flat = set(range(0, ROWS, 3))
    whole = steps(flat, 0, 3)
    assert steps(flat, 0, 3, first=6, position=whole[4][1]) == whole[5:]
