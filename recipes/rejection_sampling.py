"""Rejection sampling: fine-tune on the best sample of each prompt (RAFT, Dong et al. 2023).

baton train yamls/demo.yaml train.step=recipes/rejection_sampling.py:step output_dir=runs/rejection
"""

import baton


def step(session: baton.Session) -> None:
    groups = session.sample(session.draw())
    best = [max(group, key=lambda episode: episode.reward or 0) for group in groups]
    accepted = [episode for episode in best if (episode.reward or 0) > 0]
    session.log({"accepted": len(accepted) / len(groups)})
    session.train(accepted, loss="cross_entropy")
