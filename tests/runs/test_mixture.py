"""A whole run on a single-turn task and a tool task."""

import json
import shutil

import pytest
import reference
import tiny
from harness import LR, ROOT, TASKS, episodes_of, settings

import baton

pytestmark = pytest.mark.usefixtures("ray_cluster")


def model_that_calls_tools(folder, template):
    """A random model would never spell a call, so this one has sixty tokens that are each a whole call."""
    words = tiny.tokenizer(template)
    calls = [{"name": "calculate", "arguments": {"a": i, "operation": "*", "b": 7}} for i in range(60)]
    words.add_tokens([f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls])
    tiny.save_model(folder, template=template, stops=100, vocab_size=len(words))
    words.save_pretrained(folder)
    return str(folder)


def test_it_equals_the_plain_recomputation_and_resumes_to_the_same_episodes(tmp_path, trl_template):
    model = model_that_calls_tools(tmp_path / "model", trl_template("qwen2_5"))
    rows, run = str(tmp_path / "rows.jsonl"), tmp_path / "run"
    plain = {
        "weight": {1: 1, 4: 5},
        "data": {"train": rows, "eval": {"near": rows}, "sampler": {"skip_above": 0.4, "revisit_below": 0.4}},
        "rewards": [f"{TASKS}:varied"],
        "rollout": {"max_new_tokens": 5},
        "eval": {"pass_reward": 0.5},
    }
    tools = {
        "weight": 2,
        "data": {"train": rows, "eval": rows, "prompt_template": "Compute {answer}."},
        "rewards": [{"fn": f"{TASKS}:varied", "weight": 2}, f"{TASKS}:hidden_answer"],
        "rollout": {
            "tools": [f"{ROOT}/examples/calculator/tools.py:calculate"],
            "max_turns": 2,
            "generations_per_prompt": 3,
        },
    }
    config = settings(
        tmp_path,
        model,
        tasks={"plain": plain, "tools": tools},
        data={"train": None, "shuffle": True},
        rewards=[],
        train={"steps": 4},
        eval={"max_rows": 2},
        checkpoint={"every": 2},
    )
    baton.train(config)
    first = [episodes_of(config, step) for step in (1, 2, 3, 4)]
    shutil.rmtree(run / "checkpoints/step-000004")
    for step in (3, 4):
        (run / f"episodes/{step:06d}.jsonl").unlink()
    baton.train(config, ["train.steps=5"])
    reference.check_run(run, model, LR)

    def played(episodes):
        return [(e["task"], e["row"], e["reward"], [s["token_ids"] for s in e["sequences"]]) for e in episodes]

    assert [played(episodes_of(config, step)) for step in (1, 2, 3, 4)] == list(map(played, first))
    by_task = {task: [e for step in first for e in step if e["task"] == task] for task in ("plain", "tools")}
    for episode in by_task["plain"]:
        assert episode["reward"] == episode["scores"]["varied"]
        assert episode["turns"] == 1 and sum(episode["sequences"][0]["loss_mask"]) <= 5
    for episode in by_task["tools"]:
        assert episode["reward"] == pytest.approx(2 * episode["scores"]["varied"] + episode["row"])
        assert len(episode["sequences"]) == 1 and episode["index"] < 3
    answered = [
        e for e in by_task["tools"] if any(m["role"] == "tool" and m["content"].isdigit() for m in e["messages"])
    ]
    assert any(episode["turns"] == 2 and episode["advantage"] for episode in answered)

    lines = reference.records(run / "metrics.jsonl")
    for task in by_task:
        rewards = [episode["reward"] for episode in first[0] if episode["task"] == task]
        assert lines[0][f"tasks/{task}/reward/mean"] == pytest.approx(sum(rewards) / len(rewards))
    restored = [lines[1][f"tasks/plain/sampler/{name}"] for name in ("skipped", "to_revisit")]
    assert any(restored)
    held_out = reference.records(run / "eval.jsonl")[-1]
    assert [held_out[f"eval/{name}episodes/count"] for name in ("", "plain/near/", "tools/")] == [4, 2, 2]
