"""A curriculum with early stopping: sums get larger as the model masters them.

    baton train yamls/demo.yaml train.step=recipes/curriculum.py:step train.steps=40 output_dir=runs/curriculum

All that the step remembers is in `session.state`, and its randomness comes from `session.step`. So a run that is
resumed or healed goes exactly as an undisturbed one.
"""

import random

import baton

LEVELS = [4, 9, 20]  # the largest number in a sum
PASS_MARK = 0.7
EVALUATE_EVERY = 2
PATIENCE = 3  # evaluations in a row with no new best


def step(session: baton.Session) -> None:
    state = session.state
    level = state.setdefault("level", 0)
    rng = random.Random(session.step)
    numbers = [(rng.randint(1, LEVELS[level]), rng.randint(1, LEVELS[level])) for _ in range(4)]
    metrics = session.train(session.sample([{"a": a, "b": b, "answer": a + b} for a, b in numbers]))
    session.log({"level": level})
    if metrics["reward/mean"] >= PASS_MARK:
        state["level"] = min(level + 1, len(LEVELS) - 1)

    if session.step % EVALUATE_EVERY == 0:
        score = session.evaluate()["eval/reward/mean"]
        if "best" not in state or score > state["best"]:
            state.update(best=score, best_step=session.step)
        elif session.step - state["best_step"] >= PATIENCE * EVALUATE_EVERY:
            session.stop()
