"""64 episodes of 4 turns with long-tailed delays between turns: python benchmarks/multi_turn.py

A step's rollout cannot be shorter than its longest episode's delays, nor than the time that the engine is busy.
"""

import tempfile
from pathlib import Path

import tiny_task
from common import records, train

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    config = tiny_task.write_task(
        folder,
        model={},
        row={"turns": 4, "delay": 0.3},
        words=30,
        rollout={"environment": f"{tiny_task.__file__}:SlowWorld", "max_turns": 4, "max_new_tokens": 16},
        train={"steps": 5, "prompts_per_step": 8},
    )
    for step in train(config, folder / "run")[1][1:]:
        episodes = records(folder / f"run/episodes/{step['step']:06d}.jsonl")
        longest, busy = max(e["scores"]["environment"] for e in episodes), step["rollout-0/engine/busy"]
        rollout, tokens = step["time/wait_for_rollouts"], step["tokens/unpacked"]
        print(
            f"rollout {rollout:.2f} s, longest episode's delays {longest:.2f} s, engine busy {busy:.2f} s: "
            f"{rollout / max(longest, busy):.2f} x the floor. Of {tokens:.0f} tokens, {step['tokens/sampled']} were "
            f"sampled, {step['rollout-0/engine/prefilled_tokens']} prefilled and {step['tokens/packed']:.0f} packed."
        )
