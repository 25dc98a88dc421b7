"""A small random model and a task for it, for benchmarks that measure the system and not the model."""

import asyncio
import json
import random
import sys
import zlib
from pathlib import Path
from typing import Any


def checksum_reward(completion: str) -> float:
    """Varies within every group, and is the same in every run."""
    return zlib.crc32(completion.encode()) % 1000 / 1000


def noise() -> float:
    """Never goes flat within a group, whatever the model says."""
    return random.random()


def remembering_step(session: Any) -> None:
    """A step of one's own. Its advantages depend on its state, and its state on every sample so far."""
    groups = session.sample(session.draw())
    state = session.state
    baseline = state.get("baseline", 0.5)
    rewards = [episode.reward for group in groups for episode in group]
    state["baseline"] = 0.9 * baseline + 0.1 * sum(rewards) / len(rewards)
    session.train(groups, advantages=[reward - baseline for reward in rewards])
    state.setdefault("checksums", []).append(zlib.crc32(groups[0][0].text.encode()))


def long_tail(rng: random.Random) -> float:
    """A delay, in medians."""
    return min(rng.lognormvariate(0, 1), 12)


class SlowWorld:
    """Each turn waits for a log-normal time, as tools do. The episode's reward is its total wait."""

    def reset(self, delay: float, turns: int) -> None:
        self.median, self.turns_left = delay, turns

    async def step(self, reply: str) -> tuple[str, float, bool]:
        wait = self.median * long_tail(random.Random(reply))
        await asyncio.sleep(wait)
        self.turns_left -= 1
        return "The tool is done.", wait, not self.turns_left


class Search:
    """A tool that takes every reply for a query, so that all trainers get the same turns from any model."""

    def reset(self) -> None:
        pass

    def step(self, reply: str) -> tuple[str, float, bool]:
        page = zlib.crc32(reply.encode()) % 1000
        return f"Page {page} matches your search. It says to add up the amounts first.", 0.0, False


def write_task(folder: Path, model: dict[str, Any], row: dict[str, Any], words: int = 3, **sections: Any) -> str:
    """Returns the config's path. `row` is added to every row, and `sections` to the config."""
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
    import tiny

    rng = random.Random(0)
    prompts = [" ".join(str(rng.randrange(1000)) for _ in range(words)) for _ in range(1000)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt} | row) + "\n" for prompt in prompts))
    config = {
        "model": {"name": tiny.save_model(folder / "model", **model), "dtype": "float32"},
        "data": {"train": str(folder / "rows.jsonl")},
        "rewards": [f"{Path(__file__).resolve()}:checksum_reward"],
        "checkpoint": {"every": None},
    }
    (folder / "config.yaml").write_text(json.dumps(config | sections))
    return str(folder / "config.yaml")
