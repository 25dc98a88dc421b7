"""A whole run on a single-turn task and a tool task, which the agents of five frameworks then join."""

import json
import shutil
from itertools import groupby

import pytest
import reference
import tiny
from harness import LR, ROOT, TASKS, episodes_of, settings

import baton

pytestmark = pytest.mark.usefixtures("ray_cluster")

FRAMEWORKS = ("agents_sdk", "anthropic", "langchain", "langgraph", "smolagents")


def model_that_calls_tools(folder, template):
    """A random model would never spell a call, so this one has sixty tokens that are each a whole call.

    Its template cuts the system prompt short, since that of smolagents would take thousands of these tokens.
    """
    template = template.replace("messages[0]['content']", "messages[0]['content'][:40]")
    words = tiny.tokenizer(template)
    calls = [{"name": "multiply", "arguments": {"a": i, "b": 7}} for i in range(60)]
    words.add_tokens([f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls])
    tiny.save_model(folder, template=template, stops=100, vocab_size=len(words))
    words.save_pretrained(folder)
    return str(folder)


def agent_task(name, rows):
    """From step 5 on, these take nearly all the draws."""
    return {
        "weight": {4: 0, 5: 1000},
        "data": {"train": rows},
        "rewards": [f"{TASKS}:varied"],
        "rollout": {
            "agent": f"{ROOT}/examples/frameworks/with_{name}.py:solve",
            "max_turns": 2,
            "generations_per_prompt": 8,
            "reward_workers": 1,
            "run_in": "processes" if name == "smolagents" else "threads",  # a process imports its framework again
        },
    }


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
            "tools": [f"{TASKS}:multiply"],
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
    config["tasks"] |= {name: agent_task(name, rows) for name in FRAMEWORKS}
    baton.train(config, ["train.steps=6"])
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
    assert [lines[-1][f"tasks/{task}/groups/share"] for task in by_task] == [0, 0]

    joined = episodes_of(config, 5) + episodes_of(config, 6)
    assert not any(episode["error"] for episode in joined)
    for name in FRAMEWORKS:
        learned_from = [e for e in joined if e["task"] == name and e["advantage"] and e["turns"] == 2]
        assert learned_from, name
        for episode in learned_from:
            (sequence,) = episode["sequences"]
            assert sum(is_trained for is_trained, _ in groupby(sequence["loss_mask"])) == 2
    masked = {name: sum(line.get(f"tasks/{name}/tokens/masked", 0) for line in lines) for name in FRAMEWORKS}
    assert [name for name in FRAMEWORKS if masked[name]] == ["smolagents"]  # only it forces its calls
