import asyncio
import json
import os
import re
import signal
import time

import numpy as np
import psutil
import pytest
from harness import ROOT, is_running, wait_for

from baton.config.schema import RewardConfig
from baton.controller.outputs.loggers.mlflow_logger import legal_name
from baton.errors import ConfigError
from baton.rewards.answers import ExactMatch, gsm8k
from baton.rewards.calling import Reward, reward_names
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
        (r"So \boxed{72} \text{ cm}^2, in 3 steps", 72, 1),
        (r"\boxed{\frac{1}{2}} of 3", 0.5, 1),
        ("It is 72 m^2", 72, 1),
        ("no idea", 0, 0),
        pytest.param("9" * 10_000, 9, 0, id="huge"),
        ("3", "unknown", None),
        ("5", "3,5", None),
        ("0", "1 000", 0),
        ("1000", "1\N{NO-BREAK SPACE}000", 1),
        ("11", "1.23E+11", 0),
        ("123,000,000,000", "1.23E+11", 1),
        ("16", 1e16, 0),
        ("", "", None),
        ("nan", float("nan"), None),
    ],
)
def test_gsm8k_judges_the_final_number(completion, answer, score):
    assert gsm8k(completion, answer) == score


def test_an_answer_that_cannot_be_read_for_certain_is_named_by_row(check):
    rows = [{"prompt": "Hi", "answer": answer} for answer in ("7", "3,5", "")]
    assert "rows 1, 2 (counting from 0): the answer is empty, or 'gsm8k'" in check(rows, rewards=["gsm8k"])[1].notes[-1]


def test_exact_match_takes_the_integer_that_pandas_made_a_float_and_no_empty_cell():
    assert [ExactMatch()(*pair) for pair in (("7", 7.0), ("7", "007"), ("", ""), ("None", None))] == [1, 0, None, None]


def score_all(completions, *rewards, memory_gb=None, prompt="p", extras=None, **columns):
    """Through real worker processes, all of which must be gone afterwards."""

    async def main():
        pool = RewardPool(rewards, 1, memory_gb, steps=9)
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
            if extras is not None:
                extras.extend(episode.extras for episode, _ in played)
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


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_reward_may_use_a_process_pool(tmp_path, method):
    (tmp_path / "pooled.py").write_text(
        "import multiprocessing\n"
        "def double(x):\n    return 2 * x\n"
        "def score(completion):\n"
        f"    with multiprocessing.get_context({method!r}).Pool(1) as pool:\n"
        "        return pool.apply(double, [int(completion)])\n"
    )
    assert score_all(["4"], RewardConfig(fn=f"{tmp_path}/pooled.py:score", timeout=15)) == [({"score": 8}, {})]


def test_no_is_false_for_a_parameter_that_is_a_boolean():
    def score(strict: bool, language):
        return float(strict is False and language == "no")

    assert score_all("a", RewardConfig(fn=score, args={"strict": "no", "language": "no"})) == [({"score": 1}, {})]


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
    def ranked(prompts, completions, completion_ids, answer, trainer_state, log_metric, **more):
        log_metric("left", trainer_state.max_steps - trainer_state.global_step)
        more["log_extra"]("said", completions)
        assert (prompts, completion_ids, answer, trainer_state.global_step) == (["p"] * 3, [[8, 9]] * 3, [4] * 3, 2)
        return np.argsort(completions)

    rewards, extras = [RewardConfig(fn=ranked), RewardConfig(fn=lambda completions: [1], name="short")], []
    outcomes = score_all("bca", *rewards, extras=extras)
    assert extras == [{"left": 7, "said": text} for text in "bca"]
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


def test_verls_extra_info_may_be_json_text_and_its_batch_rewards_get_lists():
    def single(solution_str, extra_info):
        return extra_info["level"]

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, extra_infos[0]["level"]) == (["sums"] * 2, 3)
        return [float(given == truth) for given, truth in zip(solution_strs, ground_truths)]

    columns = {"data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": '{"level": 3}'}
    outcomes = score_all("45", RewardConfig(fn=single), RewardConfig(fn=batch), **columns)
    assert outcomes == [({"single": 3, "batch": right}, {}) for right in (1, 0)]


def test_a_verl_reward_is_refused_a_row_with_no_ground_truth():
    def reward(**settings):
        return Reward(RewardConfig(fn=lambda solution_str, ground_truth: 0, **settings), "rewards.0")

    for row in ({"answer": 1}, {"reward_model": '{"ground_truth": 1}'}):
        with pytest.raises(KeyError, match=r"reward_model\.ground_truth"):
            reward().mapped_columns(row)
    assert reward(columns={"ground_truth": "answer"}).mapped_columns({"answer": 1}) == {"ground_truth": 1}


def built_in(name, **args):
    return Reward(RewardConfig(fn=name, args=args), "rewards.0").function


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        (r"So $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        (r"\boxed{2\sqrt{2}}", r"We get 3 and then $\boxed{\sqrt{8}}$.", 1),
        (r"\boxed{(x+1)^2}", "$x^2+2x+1$", 1),
        (r"\boxed{3}", r"3\pi", 0),
        ("The answer is 1,072.", "3 + 4\n#### 1,072", 1),
        (r"\boxed{0.00001}", 1e-5, 1),
        (r"\boxed{0}", 0, 1),
        ("no idea", 4, 0),
        ("4", "", None),
        ("4", None, None),
    ],
)
def test_math_compares_values_not_spellings(completion, answer, score):
    assert built_in("math")(completion, answer) == score


@pytest.mark.parametrize(
    ("completion", "chosen"),
    {
        "B": "B",
        " (b)\n": "B",
        "**C.** Paris": "C",
        "A good guess is hard. The answer is **(D)**.": "D",
        "Answer: A. No, wait. Final answer: c": "C",
        "The correct answer is option B, since A is false.": "B",
        r"$\boxed{\text{E}}$": "E",
        "<think>The answer is A.</think><answer>B</answer>": "B",
        "I would pick (C) here.": "C",
        "Answer: I": "I",
        "Answer: I think it is (B)": "B",
        "The answer is B and I'm sure.": "B",
        "The answer is B, A is wrong.": "B",
        "The answer is B. Another tempting option is C, but no.": "B",
        "The answer is a city.": None,
        "A cat sat.": None,
        "The answer is A or B.": None,
        "A. one\nB. two\nC. three": None,
        "Either (A) or (B)": None,
        "": None,
    }.items(),
)
def test_multiple_choice_rewards_one_letter_at_most(completion, chosen):
    reward = built_in("multiple_choice")
    assert [letter for letter in "ABCDEFGHIJ" if reward(completion, letter)] == [chosen] * bool(chosen)


def test_multiple_choice_reads_an_answer_as_a_letter_or_a_place():
    assert [built_in("multiple_choice")("B", answer) for answer in ("b", "(B)", 1, "1", 0, 10, "AB", None)] == [
        *[1] * 4,
        0,
        *[None] * 3,
    ]
    assert built_in("multiple_choice", letters="1234")("Answer: 1", "1") == 1


def test_exact_match_format_length_and_unfinished():
    plain, tagged = built_in("exact_match"), built_in("exact_match", pattern="<a>(.*?)</a>", ignore_case=True)
    assert [plain(" New  York\n", answer) for answer in ("New York", "new york", ["NY", "New York"], None)] == [
        1,
        0,
        1,
        None,
    ]
    assert [tagged(text, "Rome") for text in ("<a>Oslo</a> <a>ROME</a>", "<a>Rome</a><a>Oslo</a>", "Rome")] == [1, 0, 0]
    assert [built_in("format", pattern=r"\A<t>.*</t>")(text) for text in ("<t>a\nb</t> c", " <t></t>")] == [1, 0]
    episodes = [{"sequences": [{"loss_mask": [0, 1]}, {"loss_mask": [0] + [1] * (n - 1)}]} for n in (1, 3, 9)]
    assert [built_in("length", zero_at=2, one_at=6)(episode) for episode in episodes] == [0, 0.25, 1]
    assert [built_in("length", zero_at=4, one_at=3)(episode) for episode in episodes] == [1, 1, 0]
    assert [built_in("unfinished")(reason) for reason in ("stop", "length", "max_turns")] == [0, -1, -1]


SERVER = {"url": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"fn": "format", "args": {"pattern": "(a"}}, "args.pattern: not a valid regular expression"),
        ({"fn": "format"}, "args.pattern: this reward needs it"),
        ({"fn": "format", "args": {"patern": "a"}}, "Did you mean 'pattern'"),
        ({"fn": "exact_match", "args": {"pattern": "(a)(b)"}}, "at most one group"),
        ({"fn": "length", "args": {"one_at": "many"}}, "args.one_at: expected a valid integer"),
        ({"fn": "length", "args": {"one_at": 0}}, "two different counts"),
        ({"fn": "multiple_choice", "args": {"letters": "A-D"}}, "args.letters"),
        ({"fn": "math"}, "set rewards.0.columns"),
        ({"fn": "math", "columns": {"answer": "soluton"}}, "Did you mean 'solution'"),
        ({"fn": "math", "columns": {"anser": "solution"}}, "Did you mean 'answer'"),
        ({"fn": "reward_model", "args": {"model": "m", "device": "tpu"}}, "args.device: expected 'auto' or 'cpu'"),
        ({"fn": "http", "args": {"url": "localhost:80"}}, "args.url: expected an address"),
        ({"fn": "http", "args": {"url": "http://me:hunter2@127.0.0.1"}}, "args.url: a secret"),
        ({"fn": "http", "args": {"url": "http://127.0.0.1/?api_key=hunter2"}}, "args.url: a secret"),
        ({"fn": "http", "args": SERVER | {"api_key": "hunter2\nmore"}}, "args.api_key: a header"),
        ({"fn": "http", "args": SERVER | {"api_key": ["hunter2"]}}, "args.api_key: expected a valid string"),
        ({"fn": "http", "args": SERVER | {"max_concurrent": 0}}, "args.max_concurrent"),
        ({"fn": "judge", "args": SERVER | {"model": "m", "rubric": " "}}, "args.rubric"),
        ({"fn": "trl.rewards:get_repetition_penalty_reward", "args": {"max_penalty": 1}}, "should not be positive"),
        ({"fn": lambda: 3, "factory": True}, "must give a function"),
        ({"fn": lambda environments: []}, "Set rollout.environment"),
    ],
)
def test_bad_args_are_refused_by_key(entry, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        Reward(RewardConfig(**entry), "rewards.0").check(["prompt", "solution"])
    assert str(caught.value).startswith("rewards.0") and "hunter2" not in str(caught.value)


def test_extras_are_json_and_two_rewards_keep_their_own():
    def make(note):
        return lambda: {"score": 1, "note": note, "odd": [np.float32(2), float("nan"), {3}], "long": "x" * 10**6}

    rewards = [RewardConfig(fn=make, name=name, args={"note": name}, factory=True) for name in "ab"]
    found = []
    assert score_all(["x"], *rewards, extras=found) == [({"a": 1, "b": 1}, {})]
    (extras,) = found
    assert (extras["note"], extras["b/note"], extras["odd"], len(extras["long"])) == ("a", "b", [2, None, "{3}"], 16384)
