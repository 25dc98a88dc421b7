"""What the checks before a run make of rows for supervised training, and of configs with no rewards."""

import csv
import json

import pytest
from harness import BASE, TASKS

from baton import ConfigError
from baton.controller.data import conversations

USER, REPLY = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "twelve"}
AGAIN = {"role": "user", "content": "And?"}
SFT = {"algorithm": {"name": "sft"}, "rewards": []}
NO_REWARDS = BASE.replace("rewards: [gsm8k]\n", "")


def trained_text(checked):
    conversation = conversations.of_row(checked.train_sets[0].rows[0], checked.config.data)
    _, transcript = conversations.given_episode(checked.chat, conversation, 1, 0)
    (sequence,) = transcript.sequences
    return checked.chat.decode(sequence.token_ids[sequence.loss_mask.astype(bool)].tolist())


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"prompt": "Hello", "completion": "twelve"}, 1),
        ({"prompt": [USER], "completion": [REPLY]}, 1),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([REPLY])}, 1),
        ({"prompt": [USER, REPLY, AGAIN], "completion": "twelve"}, 1),
        ({"prompt": [USER, REPLY, AGAIN, REPLY]}, 2),
        ({"messages": [USER, REPLY, AGAIN, REPLY]}, 2),
        ({"prompt": "Hello", "messages": [USER, REPLY]}, 1),
        ({"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "twelve"}]}, 1),
    ],
)
def test_each_usual_layout_trains_the_reply_and_the_token_that_ends_it(check, row, turns):
    _, checked, problems = check([row], **SFT)
    assert problems == ""
    assert trained_text(checked) == "twelve<|im_end|>" * turns
    assert checked.config.rollout.replicas == 0


def test_a_spreadsheet_with_its_own_column_names_trains(check, tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Question", "Answer"], ["Hello", "12"]])
    data = {"train": str(tmp_path / "rows.csv"), "prompt_column": "question", "completion_column": "answer"}
    _, checked, _ = check(data=data | {"system_prompt": "Be brief."}, **SFT)
    assert trained_text(checked) == "12<|im_end|>"
    assert checked.train_sets[0].first_prompt.startswith("<|im_start|>system\nBe brief.")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hello", "completions": "twelve"}, "no column 'completion'. Did you mean 'completions'?"),
        ({"prompt": "Hello", "completion": " "}, "the column 'completion' is empty"),
        ({"prompt": "", "completion": "twelve"}, "the prompt is empty"),
        ({"prompt": "Hello", "completion": None}, "no reply to train on"),
        ({"prompt": [USER, REPLY], "completion": "seven"}, "not clear which to train on"),
        ({"prompt": [1, 2], "completion": "twelve"}, "token ids cannot be joined"),
        ({"prompt": "Hello", "completion": [USER]}, "nothing to train on"),
        ({"prompt": "Hello", "completion": "twelve " * 100}, "the conversation is too long"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_named(check, row, message):
    _, _, problems = check([{"prompt": "Hello", "completion": "twelve"}, row], model={"max_context": 64}, **SFT)
    assert "data.train, row 1 " in problems
    assert message in problems


def test_passes_count_only_the_rows_that_fit(check):
    rows = [{"prompt": "Hello", "completion": "twelve " * (100 if i < 3 else 1)} for i in range(10)]
    changes = {"model": {"max_context": 64}, "data": {"long_prompts": "skip"}, "train": {"steps": None, "passes": 2}}
    _, checked, _ = check(rows, **changes, **SFT)
    assert checked.config.train.steps == 5  # 14 rows, 3 at a time
    assert "data.train: skipping 3 of 10 rows, whose conversations are too long." in checked.notes


def test_sft_keeps_its_replicas_to_score_held_out_samples(check, tmp_path):
    changes = {"data": {"eval": str(tmp_path / "rows.jsonl")}, "rewards": [f"{TASKS}:hidden_answer"]}
    _, checked, _ = check([{"messages": [USER, REPLY]}], **SFT | changes)
    assert (checked.config.rollout.replicas, checked.eval_sets[0].has_prompts, checked.eval_sets[0].has_replies) == (
        1,
        True,
        True,
    )


def test_a_step_of_ones_own_may_have_any_rows_but_must_take_a_session(check, tmp_path):
    rows, own = [{"chosen": "a", "rejected": "b"}], {"rewards": [], "train": {"step": lambda session: None}}
    assert check(rows, **own)[2] == ""
    assert "nothing to measure" in check(rows, data={"eval": str(tmp_path / "rows.jsonl")}, **own)[2]
    assert "must take one argument" in check(rows, rewards=[], train={"step": lambda: None})[2]
    assert "no function or class 'stepp'" in check(rows, rewards=[], train={"step": f"{TASKS}:stepp"})[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing would score"),
        ("algorithm: {name: distill}", "needs a teacher"),
        ("rewards: [gsm8k]\nteacher: {name: t}", "teacher: it would be ignored"),
        ("rewards: [gsm8k]\nreference: {name: r}", "reference: it would be ignored"),
        ("rewards: [gsm8k]\nrollout: {replicas: 0}", "needs at least 1"),
        ("rewards: [gsm8k]\nalgorithm: {name: sft}", "scores only held-out samples"),
        ("algorithm: {name: sft, max_staleness: 1}", "algorithm.max_staleness: sft"),
        ("algorithm: {name: sft}\ntrain: {betas: [0.9, 1]}", "train.betas"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text, base=NO_REWARDS)


def test_distillation_alone_needs_no_groups(load):
    config = load(
        "algorithm: {name: distill}\nteacher: {name: t}\nrollout: {generations_per_prompt: 1}", base=NO_REWARDS
    )
    assert config.rewards == []
