"""Each preset that TRL also has makes the updates that TRL's own loss makes, on the same batch."""

import math

import datasets
import pytest
import reference
import torch
import trl
from backend_suite import make_episodes, start, train_on, weights_of
from harness import ROOT
from papers import descend
from post_training_suite import BETA, dpo_step, given_episodes

LIMIT, EPOCHS = 14, 3
SAME = {"use_bias_correction_kl": False}
CASES = {
    "grpo": (
        0.3,
        {"kl_coef": 0.2, "entropy_coef": 0.05},
        SAME | {"loss_type": "dapo", "beta": 0.2, "entropy_coef": 0.05},
    ),
    "grpo by episode": (0.3, {"normalizer": "episodes"}, {"loss_type": "grpo"}),
    "dr_grpo": (1.0, {}, {"loss_type": "dr_grpo"}),
    "dapo": (0.3, {}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        0.2,
        {},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": (0.6, {}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "rloo": (0.005, {}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_updates_are_trls(model_folder, tmp_path, case):
    (lr, ours, theirs), name, folder = CASES[case], case.split()[0], model_folder()
    episodes = make_episodes(reference.load(folder), [[1.0, 0.0, 0.25, 0.5], [0.0, 2.0, 0.5, 1.0]] * 3, (2, 12, 7, 3))
    episodes = [e for e in episodes if len(e["sequences"]) == 1 and all(e["sequences"][0]["loss_mask"][11:])]
    algorithm = {"name": name, "epochs": EPOCHS} | ours
    backend, learner = start(folder, lr=lr, rollout={"max_new_tokens": LIMIT}, algorithm=algorithm)
    result = train_on(learner, episodes)

    kind, settings = (trl.RLOOTrainer, trl.RLOOConfig) if name == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "beta": 0.0}
    trainer = kind(
        folder,
        lambda **_: [],
        settings(str(tmp_path), max_completion_length=LIMIT, **common | theirs),
        train_dataset=datasets.Dataset.from_list([{"prompt": "unused"}]),
    )
    trainer.current_gradient_accumulation_steps = 1
    ids, mask, old = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(e["sequences"][0][column]) for e in episodes], batch_first=True)
        for column in ("token_ids", "loss_mask", "logprobs")
    )
    mask, old = mask[:, 11:], old[:, 11:].float()
    inputs = {
        **{"prompt_ids": ids[:, :11], "prompt_mask": torch.ones_like(ids[:, :11])},
        **{"completion_ids": ids[:, 11:], "completion_mask": mask, "num_items_in_batch": mask.sum()},
        **{"old_per_token_logps": old, "ref_per_token_logps": old, "old_logps": old.sum(1)},
        "advantages": torch.tensor(result.advantages).float(),
    }
    losses = []
    for _ in range(EPOCHS):
        losses.append(trainer._compute_loss(trainer.model.train(), inputs))
        descend(trainer.model, losses[-1], lr)
    assert math.isclose(result.metrics["loss"], sum(losses).item() / EPOCHS, rel_tol=1e-3)
    assert reference.largest_difference(weights_of(backend), trainer.model.state_dict()) < 2e-5
    bounds = ["cispo_clip_ratio"] if name == "cispo" else ["clip_ratio/low_mean", "clip_ratio/high_mean"]
    assert all(max(trainer._metrics["train"][bound]) > 0 for bound in bounds)


def test_the_guides_conversion_of_max_steps_gives_trls_batches_and_updates(model_folder, tmp_path):
    assert "divide by the mini-batches and by `num_iterations`" in (ROOT / "docs/moving.md").read_text()
    theirs = {"max_steps": 8, "steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2}
    small = {"per_device_train_batch_size": 1, "num_generations": 2, "max_completion_length": 2}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    batches = []

    def reward(completions, **_):
        batches.append(completions)
        return list(range(len(completions)))

    rows = datasets.Dataset.from_list([{"prompt": "Hello"}] * 16)
    trl.GRPOTrainer(model_folder(), reward, trl.GRPOConfig(str(tmp_path), **theirs | small | quiet), rows).train()

    minibatches, epochs = (
        theirs["steps_per_generation"] // theirs["gradient_accumulation_steps"],
        theirs["num_iterations"],
    )
    steps = theirs["max_steps"] // minibatches // epochs
    _, learner = start(model_folder(), algorithm={"minibatches": minibatches, "epochs": epochs})
    updates = train_on(learner, make_episodes(reference.load(model_folder()), [[0.0, 1.0]] * 2)).metrics["updates"]
    assert (steps, steps * updates) == (len(batches), theirs["max_steps"])


ON_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def one_turn_pairs(folder):
    """Three groups of two given replies, each of which follows its prompt's 11 tokens."""
    episodes = given_episodes(reference.load(folder), [2, 2, 2])
    for episode in episodes:
        sequence = episode["sequences"][0]
        episode["sequences"] = [sequence | {"loss_mask": [0] * 11 + [1] * (len(sequence["token_ids"]) - 11)}]
    return episodes


def test_sft_makes_the_loss_and_the_updates_of_trls_sft_trainer(model_folder, tmp_path):
    episodes = given_episodes(reference.load(model_folder()), [1] * 6)
    rows = [{"input_ids": s["token_ids"], "assistant_masks": s["loss_mask"]} for e in episodes for s in e["sequences"]]
    trainer = trl.SFTTrainer(
        model_folder(), trl.SFTConfig(str(tmp_path), **ON_CPU), None, datasets.Dataset.from_list(rows)
    )
    backend, learner = start(model_folder(), lr=0.1, algorithm={"name": "sft"})
    for step in (1, 2):
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
        descend(trainer.model, loss, 0.1)
        assert math.isclose(train_on(learner, episodes, step).metrics["loss"], loss.item(), rel_tol=1e-4)
    assert reference.largest_difference(weights_of(backend), trainer.model.state_dict()) < 2e-5


def test_dpo_as_a_column_makes_the_loss_and_the_updates_of_trls_dpo_trainer(model_folder, tmp_path):
    episodes = one_turn_pairs(model_folder())
    ids = [episode["sequences"][0]["token_ids"] for episode in episodes]
    pairs = [{"prompt_ids": a[:11], "chosen_ids": a[11:], "rejected_ids": b[11:]} for a, b in zip(ids[::2], ids[1::2])]
    unused = datasets.Dataset.from_list([{"prompt": "Hello", "chosen": " there", "rejected": " user"}])
    settings = trl.DPOConfig(str(tmp_path), beta=BETA, **ON_CPU)
    trainer = trl.DPOTrainer(model_folder(), args=settings, train_dataset=unused)
    backend, learner = start(model_folder(), lr=0.02, algorithm={"normalizer": "sums"})
    for step in (1, 2, 3):
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(pairs))
        norm = descend(trainer.model, loss, 0.02)
        metrics, found = dpo_step(learner, episodes, step)
        assert math.isclose(found, loss.item(), rel_tol=1e-3)
        assert math.isclose(metrics["grad_norm"], norm, rel_tol=1e-3)
    assert reference.largest_difference(weights_of(backend), trainer.model.state_dict()) < 2e-5
