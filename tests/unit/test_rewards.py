import asyncio
import json
import os
import signal
import time

import numpy as np
import psutil
import pytest
from harness import ROOT, is_running, wait_for

from baton.config.schema import RewardConfig
from baton.controller.tracking import legal_name
from baton.rewards.builtin import gsm8k
from baton.rewards.calling import reward_names
from baton.rewards.pool import RewardPool
from baton.types import Episode, GroupRequest, TokenSequence, Transcript

SOLUTIONS = ROOT.parent / "shared/data/gsm8k/example_model_solutions.jsonl"


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="GSM8K's labelled solutions are not beside this checkout")
def test_gsm8k_agrees_with_the_authors_labels():
    rows = [json.loads(line) for line in SOLUTIONS.read_text().splitlines()]
    solutions = [(row, entry) for row in rows for entry in row.values() if isinstance(entry, dict)]
    assert len(solutions) == 1200
    assert [
        entry for row, entry in solutions if gsm8k(entry["solution"], row["ground_truth"]) != entry["is_correct"]
    ] == []


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("So she has $1,000.00.", "2 + 2\n#### 1000", 1),
        (r"\boxed{1{,}250}", 1250, 1),
        ("It is -5", "#### -5", 1),
        ("a loss of -$5", 5, 0),
        ("pages 3-5", 5, 1),
        ("1,2,3", 3, 1),
        (r"\frac{1}{2}", 0.5, 1),
        ("72, or perhaps 73", "72", 0),
        ("7", "007", 1),
        ("no idea", 0, 0),
        pytest.param("9" * 10_000, 9, 0, id="huge"),
        ("3", "unknown", None),
    ],
)
def test_gsm8k_judges_the_final_number(completion, answer, score):
    assert gsm8k(completion, answer) == score


def score_all(completions, *rewards, memory_gb=None, prompt="p", **columns):
    """Through real worker processes, all of which must be gone afterwards."""

    async def main():
        pool = RewardPool(rewards, 1, memory_gb)
        await pool.start()
        request = GroupRequest(3, 0, 0, {"answer": 4, "completion": "gold"} | columns, prompt, range(0), (), 1.0)
        sequence = TokenSequence(np.array([7, 8, 9]), np.array([0, 1, 1]), np.zeros(3), np.zeros(3))
        played = [
            (
                Episode(3, 0, 0, i, turns=1),
                Transcript(
                    text, [{"role": "user", "content": "p"}, {"role": "assistant", "content": text}], [sequence]
                ),
            )
            for i, text in enumerate(completions)
        ]
        try:
            errors = await asyncio.gather(*(pool.score(request, [pair]) for pair in played))
            shared = await pool.score(request, played, as_group=True)
            return [(episode.scores, own | shared) for (episode, _), own in zip(played, errors)]
        finally:
            pool.close()
            await asyncio.sleep(0.1)

    outcomes = asyncio.run(main())
    wait_for(
        lambda: not [p for p in psutil.Process().children() if is_running(p) and "baton.rewards.worker" in p.cmdline()],
        10,
    )
    return outcomes


def test_functions_get_what_they_ask_for_by_name():
    async def asynchronous(row, completion, bonus):
        return np.float32(bonus + (row["completion"] == "gold") + (completion == "4"))

    def with_an_alarm(**everything):  # as math-verify has, which works on a main thread only
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return asyncio.run(asyncio.sleep(0, everything["answer"] == 4))

    rewards = [
        RewardConfig(fn=asynchronous, args={"bonus": 3}),
        RewardConfig(fn=with_an_alarm),
        RewardConfig(fn="gsm8k"),
    ]
    rewards += [RewardConfig(fn=lambda: None), RewardConfig(fn=lambda: float("nan"))]
    expected = {"asynchronous": 5, "with_an_alarm": 1, "gsm8k": 1, "lambda": None, "lambda_2": None}
    assert score_all(["4"], *rewards) == [(expected, {})]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_that_spins_crashes_or_raises_costs_only_its_own_episode(is_async):
    def moody(completion):
        while completion == "spin":
            pass
        actions = {
            "crash": lambda: os._exit(3),
            "memory": lambda: bytearray(1 << 60),
            "text": lambda: "1",
            "inf": lambda: 1e999,
        }
        return actions.get(completion, lambda: 1)()

    async def moody_async(completion):
        return moody(completion)

    reward = RewardConfig(fn=moody_async if is_async else moody, name="r", timeout=1)
    causes = {
        "spin": "timeout of 1 s",
        "ok": None,
        "crash": "status 3",
        "memory": "MemoryError",
        "text": "finite number",
        "inf": "finite number",
        "fine": None,
    }
    for (scores, errors), cause in zip(score_all(causes, reward), causes.values()):
        assert scores == {"r": None if cause else 1}
        assert cause in errors["r"] if cause else not errors


def test_a_reward_that_eats_memory_is_killed_before_the_node_runs_short():
    def greedy(completion):
        hoard = []
        for _ in range(int(completion)):
            hoard.append(b"x" * 10**7)
            time.sleep(0.02)
        return 1

    (_, errors), modest = score_all(["100", "1"], RewardConfig(fn=greedy), memory_gb=0.2)
    assert "reward_memory_gb (0.2)" in errors["greedy"]
    assert modest == ({"greedy": 1}, {})


def test_a_failed_call_is_tried_once_more_in_a_fresh_process(tmp_path):
    def flaky():
        (tmp_path / str(os.getpid())).touch()
        return 1 / (len(list(tmp_path.iterdir())) - 1)

    assert score_all(["x"], RewardConfig(fn=flaky)) == [({"flaky": 1}, {})]


def test_async_rewards_all_run_at_once(tmp_path):
    async def meet(completion):
        (tmp_path / completion).touch()
        started = time.monotonic()
        while len(list(tmp_path.iterdir())) < 20 and time.monotonic() < started + 20:
            await asyncio.sleep(0.01)
        return len(list(tmp_path.iterdir()))

    assert {scores["meet"] for scores, _ in score_all(map(str, range(20)), RewardConfig(fn=meet))} == {20}


def test_names_are_distinct_and_legal_in_mlflow():
    from mlflow.utils.validation import _validate_metric_name

    assert reward_names([RewardConfig(fn="a.py:f"), RewardConfig(fn="b.py:f"), RewardConfig(fn="a.py:agent")]) == [
        "f",
        "f_2",
        "agent_2",
    ]
    names = [
        legal_name(f"scores/{name}")
        for name in ("pass@1", "pass#1", "pass_1", "f(x)", "../x", "a//b", "x/", "y" * 300, "y" * 301)
    ]
    assert len(set(names)) == len(names)
    for name in names:
        _validate_metric_name(name)


def test_a_trl_reward_gets_its_whole_group_in_order():
    def ranked(prompts, completions, completion_ids, answer, trainer_state, log_metric, **_):
        log_metric("ignored", 1)
        assert (prompts, completion_ids, answer, trainer_state.global_step) == (["p"] * 3, [[8, 9]] * 3, [4] * 3, 2)
        return np.argsort(completions)

    outcomes = score_all("bca", RewardConfig(fn=ranked), RewardConfig(fn=lambda completions: [1], name="short"))
    assert [scores for scores, _ in outcomes] == [{"ranked": rank, "short": None} for rank in (2, 0, 1)]
    assert "must return a list of 3" in outcomes[0][1]["short"]


def test_a_reward_from_the_trl_package_runs_unchanged_on_a_conversation():
    reward = RewardConfig(fn="trl.rewards:think_format_reward", name="r")
    outcomes = score_all(["<think>a</think>b", "b"], reward, prompt=[{"role": "user", "content": "p"}])
    assert outcomes == [({"r": 1}, {}), ({"r": 0}, {})]


def test_a_verl_reward_reads_verls_columns():
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        assert (data_source, extra_info) == ("gsm8k", {"index": 5, "num_turns": 1})
        return {"score": float(solution_str == ground_truth), "other": "x"}

    columns = {
        "data_source": "gsm8k",
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"index": 5},
    }
    assert [scores for scores, _ in score_all(["72", "7"], RewardConfig(fn=compute_score, name="r"), **columns)] == [
        {"r": 1},
        {"r": 0},
    ]
