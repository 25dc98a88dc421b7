"""Supervised fine-tuning and then RL, in one session, with no export or restart between them.

    python recipes/sft_then_rl.py yamls/demo.yaml data.completion_column=answer output_dir=runs/sft-then-rl

Run it again to resume. The optimizer's state carries over from the first phase to the second.
"""

import sys
from contextlib import suppress

import baton

SFT_STEPS = 2
RL_STEPS = 4


def main(config: str, *overrides: str) -> None:
    with baton.Session(config, overrides) as session:
        while session.step < SFT_STEPS + RL_STEPS:
            with suppress(baton.RolledBack):  # a trainer was lost, and `session.step` has gone back to the checkpoint
                rows = session.draw()
                if session.step <= SFT_STEPS:
                    session.train([session.episode(row) for row in rows], loss="cross_entropy")
                else:
                    session.train(session.sample(rows))
        session.evaluate()


if __name__ == "__main__":
    main(*sys.argv[1:])
