"""`tasks`, named held-out sets and the sampler, up to the point where workers would start."""

import json
from collections import Counter

import numpy as np
import pytest
from harness import TASKS

from baton.config.load import load_config
from baton.config.save import changed_keys, public_tree
from baton.config.tree import dump_yaml
from baton.controller.data.draws import PromptSource
from baton.controller.data.sets import eval_block
from baton.controller.evaluation import held_out_metrics
from baton.controller.outputs.metrics import step_metrics
from baton.errors import ConfigError
from baton.rewards.weighting import RewardWeights
from baton.types import Batch, Episode, StepResult

TWO = """
model: {name: m}
tasks:
  math: {data: {train: math.jsonl}, rewards: [gsm8k]}
  qa: {data: {train: qa.jsonl}, rewards: [exact_match]}
"""


@pytest.fixture
def mixture(check, tmp_path):
    """mixture(tasks, **changes) checks a config. Unless they say otherwise, tasks have seven rows and a reward."""

    def make(tasks, problems=False, **changes):
        rows = str(tmp_path / "rows.jsonl")
        tasks = {
            name: {"rewards": [f"{TASKS}:varied"], **task, "data": {"train": rows, **task.get("data", {})}}
            for name, task in tasks.items()
        }
        _, checked, found = check(tasks=tasks, rewards=[], **{"data": {"train": None, "shuffle": True}} | changes)
        assert problems or not found
        return found if problems else checked

    return make


def rows_file(path, count, column="prompt"):
    path.write_text("".join(json.dumps({column: f"{path.stem} {i}"}) + "\n" for i in range(count)))
    return str(path)


def source_of(checked, saved=(0, None)):
    return PromptSource(checked.config, checked.train_sets, *saved)


def checkpoint_of(source):
    return json.loads(json.dumps(source.progress(source.position)))


def play(source, steps, reward=lambda request: 0.0):
    """Each step's requests. The samplers are told the rewards."""
    batches = []
    for step in steps:
        batches.append(requests := source.block(step))
        episodes = [Episode(step, request.row, request.group, 0, task=request.task) for request in requests]
        source.observe(episodes, list(map(reward, requests)))
    return batches


def rows_in(batches, task=None):
    return [request.row for batch in batches for request in batch if request.task == task]


def test_a_task_takes_the_keys_that_it_lacks_from_the_top_level_and_overrides_reach_it(load):
    overrides = "tasks.qa.rollout.max_new_tokens=9", "tasks.qa.rewards.0.weight=2", "tasks.math.weight={1: 3, 9: 0}"
    config = load("rollout: {max_new_tokens: 50, max_turns: 3}", *overrides, base=TWO)
    math, qa = config.by_task().values()
    assert [(view.rollout.max_new_tokens, view.rollout.max_turns) for view in (math, qa)] == [(50, 3), (9, 3)]
    assert (math.rewards[0].weight, qa.rewards[0].weight) == (1, 2)
    assert config.tasks["math"].weight == {1: 3, 9: 0}
    assert list(load("", "tasks.math=null", base=TWO).tasks) == ["qa"]
    with pytest.raises(ConfigError, match=r"no such task to remove.*math"):
        load("", "tasks.maths=null", base=TWO)


def test_the_saved_config_loads_as_the_same_and_has_no_secret_of_a_task(load, tmp_path, monkeypatch):
    config = load(
        "",
        "tasks.math.weight={1: 3, 9: 0}",
        "tasks.math.data.eval={aime-24: a.jsonl, 2024: {source: b.jsonl, prompt_column: q}}",
        "tasks.math.data.sampler.skip_above=0.9",
        "tasks.qa.rollout={max_turns: 2, mcp_servers: {shop: {command: python, env: {SHOP_TOKEN: open-sesame}}}}",
        base=TWO,
    )
    (tmp_path / "saved.yaml").write_text(text := dump_yaml(public_tree(config)))
    assert "open-sesame" not in text
    monkeypatch.setenv("TASKS_QA_ROLLOUT_MCP_SERVERS_SHOP_ENV_SHOP_TOKEN", "open-sesame")
    assert load_config(tmp_path / "saved.yaml") == config
    assert changed_keys(public_tree(config), config) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=x.jsonl", "each task names its own rows"),
        ("rewards=[gsm8k]", "each task names its own"),
        ("tasks.qa.rewards=[]", r"tasks\.qa\.rewards: nothing would score"),
        ("tasks.qa.data={}", r"tasks\.qa\.data\.train: this key is required"),
        ("tasks.qa.rollout.max_new_token=3", r"tasks\.qa\.rollout\.max_new_token: .*max_new_tokens"),
        ("tasks.qa.rollout.max_turns=true", r"tasks\.qa\.rollout\.max_turns: expected a number"),
        ("tasks.qa.rollout.tools=[t.py:f]", r"tasks\.qa\.rollout\.max_turns: with 1 turn"),
        ("tasks.qa.rollout.temperature=0.5", "cannot differ by task.*Set rollout.temperature instead"),
        ("tasks.qa.max_turns=3", r"tasks\.qa\.max_turns: "),
        ("tasks.qa=3", r"tasks\.qa: expected a mapping"),
        ("tasks.qa.weight=-1", r"tasks\.qa\.weight: expected 0 or more"),
        ("tasks.qa.weight={}", r"tasks\.qa\.weight: expected 0 or more"),
        ("tasks.qa.weight=.inf", r"tasks\.qa\.weight: "),
        ("tasks={a: {weight: {1: 1, 5: 0}, data: {train: a}, rewards: [gsm8k]}}", "every weight is 0 at step 5"),
        ("tasks={'a/b': {data: {train: a}, rewards: [gsm8k]}}", "'a/b' cannot be a name"),
        ("tasks.qa.data.eval={'a b': x.jsonl}", r"tasks\.qa\.data\.eval: 'a b' cannot be a name"),
        ("tasks.qa.data.eval={a: {sorce: x}}", r"tasks\.qa\.data\.eval\.a\.sorce: .*source"),
        ("tasks.qa.data.sampler.skip_passes=2", r"tasks\.qa\.data\.sampler: these settings would be ignored"),
        ("data.sampler={skip_above: 0.2, skip_below: 0.5}", "every row would be skipped"),
    ],
)
def test_a_mistake_is_named_by_its_whole_key(load, override, message):
    with pytest.raises(ConfigError, match=message):
        load("", override, base=TWO)


def test_every_task_is_checked_and_each_problem_names_its_task(mixture):
    tasks = {"fine": {}, "rows": {"data": {"prompt_column": "question"}}, "code": {"rewards": [f"{TASKS}:varied_"]}}
    problems = mixture(tasks, problems=True)
    assert "tasks.rows.data.train" in problems and "question" in problems
    assert "tasks.code.rewards.0" in problems
    assert "fine" not in problems


def test_memory_is_planned_for_the_task_that_needs_most(mixture):
    short, long = {"rollout": {"max_new_tokens": 5}}, {"rollout": {"max_new_tokens": 700}}
    assert mixture({"a": short}).lengths.trained < 100
    assert mixture({"a": short, "b": long}).lengths == mixture({"b": long}).lengths


def test_a_pass_counts_the_rows_of_the_tasks_that_are_drawn(mixture):
    checked = mixture({"a": {}, "b": {"weight": 9}, "off": {"weight": 0}}, train={"steps": None, "passes": 3})
    assert checked.config.train.steps == 14


def test_every_batch_is_close_to_the_weights_and_each_task_goes_through_its_rows(mixture):
    tasks = {"a": {"weight": 5}, "b": {"weight": 2.5}, "rare": {"weight": 0.5}, "never": {"weight": 0}}
    batches = play(source_of(mixture(tasks, train={"prompts_per_step": 6})), range(1, 41))
    drawn = Counter()
    for step, batch in enumerate(batches, 1):
        drawn.update(request.task for request in batch)
        assert all(abs(drawn[name] - step * 6 * task["weight"] / 8) < 1 for name, task in tasks.items())
    a, b = rows_in(batches, "a"), rows_in(batches, "b")
    assert sorted(a[:7]) == sorted(a[7:14]) == sorted(b[:7]) == list(range(7))
    assert a[7:14] != a[:7] != b[:7]
    assert len({request.seed for batch in batches for request in batch}) == 240
    assert play(source_of(mixture(tasks, train={"prompts_per_step": 6}, seed=1)), [1, 2]) != batches[:2]


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_schedule_is_linear_between_its_steps_and_level_outside_them(mixture, staleness):
    tasks = {"easy": {"weight": {2: 1, 6: 0}}, "hard": {"weight": {2: 0, 6: 1}}}
    checked = mixture(tasks, train={"prompts_per_step": 4}, algorithm={"max_staleness": staleness})
    batches = play(source_of(checked), range(1, 8))
    assert [len(rows_in([batch], "hard")) for batch in batches] == [0, 0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_checkpoint_of_any_step_leads_to_the_same_draws(mixture, staleness):
    sampler = {"skip_above": 0.5, "skip_passes": 2, "revisit_below": 0.5, "revisit_after": 2}
    tasks = {"a": {"weight": {1: 3, 9: 0.4}, "data": {"sampler": sampler}}, "b": {}, "c": {"weight": 0.3}}
    checked = mixture(tasks, algorithm={"max_staleness": staleness})

    def reward(request):
        return float((request.row + request.step) % 3 == 0)

    whole = play(source_of(checked), range(1, 21), reward)
    assert whole != play(source_of(checked), range(1, 21))  # the rewards do matter
    saved = 0, None
    for step, expected in enumerate(whole, 1):
        resumed = source_of(checked, saved)
        assert play(resumed, [step], reward) == [expected]
        saved = checkpoint_of(resumed)


def test_a_resumed_run_may_gain_and_lose_tasks_and_the_others_keep_their_place(mixture):
    first = source_of(mixture({"a": {}, "b": {}}))
    whole = play(source_of(mixture({"a": {}, "b": {}})), range(1, 9))
    batches = play(first, range(1, 3))
    second = source_of(mixture({"a": {}, "new": {}}), checkpoint_of(first))
    batches += play(second, range(3, 5))
    batches += play(source_of(mixture({"b": {}, "a": {}}), checkpoint_of(second)), range(5, 7))
    for task in "ab":
        assert rows_in(batches, task) == rows_in(whole, task)[: len(rows_in(batches, task))]
    assert rows_in(batches, "new") and rows_in(batches[4:], "b")


@pytest.mark.parametrize("staleness", [0, 2])
def test_one_task_keeps_the_first_releases_order_also_from_a_checkpoint_with_only_a_position(check, staleness):
    _, checked, _ = check(seed=5, data={"shuffle": True}, algorithm={"max_staleness": staleness})
    order = np.concatenate([np.random.default_rng([5, number]).permutation(7) for number in range(5)]).tolist()
    for position in (0, 4, 9):
        source = source_of(checked, (position, {}))
        batches = play(source, [1, 2])
        batches += play(source_of(checked, checkpoint_of(source)), [3, 4])
        assert rows_in(batches) == order[position : position + 12]
        assert [r.seed for batch in batches for r in batch] == [(0, 5, 0, position + i) for i in range(12)]


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ({"skip_above": 0.9, "skip_passes": 2}, "0123 023 023 0123 023"),
        ({"skip_below": 0.1, "skip_passes": 1}, "0123 013 0123 013"),
        ({"revisit_below": 0.1}, "01223 01223"),
        ({"revisit_below": 0.1, "revisit_after": 2}, "0123 02123 02123"),
        ({"skip_above": 0.2, "skip_below": 0.1}, "0123 0123"),
    ],
)
def test_the_sampler_skips_and_revisits_by_pass_rate(check, sampler, expected):
    """Row 1 always passes, row 2 never does, and the others do in one of two scored episodes."""
    rewards = {0: [2, 0.9, None], 1: [1, 1, None], 2: [0, 0.9, None], 3: [0, 1, None]}
    rows = [{"prompt": f"Row {i}"} for i in range(4)]
    _, checked, _ = check(rows, data={"sampler": sampler}, train={"prompts_per_step": 1})
    source, drawn = source_of(checked), ""
    for step in range(len(expected.replace(" ", ""))):
        (request,) = source.block(step + 1)
        source.observe([Episode(step + 1, request.row, 0, i) for i in range(3)], rewards[request.row])
        drawn += str(request.row)
    assert drawn == expected.replace(" ", "")


def test_each_held_out_set_has_its_own_prompts_settings_and_figures(mixture, tmp_path):
    hard = {"source": rows_file(tmp_path / "hard.jsonl", 1, "question"), "prompt_template": "Q: {question}"}
    math = {"data": {"eval": {"easy": rows_file(tmp_path / "easy.jsonl", 2), "hard": hard}}, "rollout": {"stop": ["!"]}}
    qa = {"weight": 0, "data": {"train": None, "eval": rows_file(tmp_path / "qa.jsonl", 1)}}
    qa["eval"] = {"generations": 4, "top_k": 0, "top_p": 1, "stop": ["?"]}
    checked = mixture({"math": math, "qa": qa}, rollout={"top_k": 5, "top_p": 0.9}, eval={"top_p": 0.5})
    requests = eval_block(checked.config, checked.eval_sets, 0)
    assert [(r.task, r.prompt, len(r.indices), r.top_p, r.top_k, r.stop) for r in requests] == [
        ("math", "easy 0", 1, 0.5, 5, ("!",)),
        ("math", "easy 1", 1, 0.5, 5, ("!",)),
        ("math", "Q: hard 0", 1, 0.5, 5, ("!",)),
        ("qa", "qa 0", 4, 1, None, ("?",)),
    ]
    episodes = [Episode(0, r.row, r.group, i, task=r.task) for r in requests for i in r.indices]
    rewards = np.array([1, 0, 1, 1, 0, 0, 0], float)
    metrics = held_out_metrics(checked.config, checked.eval_sets, Batch(0, episodes, []), rewards)
    means = {name.removesuffix("reward/mean"): value for name, value in metrics.items() if "reward/mean" in name}
    assert means == pytest.approx(
        {"eval/": 2.25 / 4, "eval/math/": 2 / 3, "eval/math/easy/": 0.5, "eval/math/hard/": 1, "eval/qa/": 0.25}
    )
    assert (metrics["eval/math/easy/reward/stderr"], metrics["eval/qa/pass_at_4/mean"]) == pytest.approx((0.5, 1))


def test_one_task_may_have_named_held_out_sets(check, tmp_path):
    sets = {"near": str(tmp_path / "rows.jsonl"), "far": rows_file(tmp_path / "far.jsonl", 2)}
    config, checked, _ = check(data={"eval": sets})
    episodes = [Episode(0, request.row, request.group, 0) for request in eval_block(config, checked.eval_sets, 0)]
    metrics = held_out_metrics(config, checked.eval_sets, Batch(0, episodes, []), np.array([1.0] * 7 + [0.0] * 2))
    assert [metrics[f"eval/{name}reward/mean"] for name in ("", "near/", "far/")] == [7 / 9, 1, 0]
    assert [note for note in checked.notes if "also in" in note] == [
        "Warning: 7 of the 7 prompts in data.eval.near are also in data.train."
    ]


def test_each_held_out_set_has_its_own_seeds_and_a_single_one_has_the_first_releases(check, mixture, tmp_path):
    def seeds(checked):
        return [request.seed for request in eval_block(checked.config, checked.eval_sets, 0)]

    rows = str(tmp_path / "rows.jsonl")
    assert seeds(check(data={"eval": rows})[1]) == [(0, 0, 1, row) for row in range(7)]
    tasks = {"math": {"data": {"eval": {"near": rows, "far": rows}}}, "qa": {"data": {"eval": rows}}}
    of_all = seeds(mixture(tasks))
    assert len(set(of_all)) == 21
    assert seeds(mixture({"qa": tasks["qa"]})) == of_all[14:]


def test_a_steps_rewards_and_metrics_are_by_task(load):
    config = load("", "tasks.qa.rewards=[{fn: gsm8k, weight: 3}]", base=TWO)
    episodes = [
        Episode(1, 0, group, 0, task=task, scores={"gsm8k": score}, masked_tokens=masked)
        for group, (task, score, masked) in enumerate([("math", 1, 0), ("qa", 1, 2), ("math", 0, 5), ("math", 1, 0)])
    ]
    rewards = RewardWeights(config).rewards(episodes).tolist()
    times = {"time/step": 1.0, "time/train": 0.0, "time/weight_sync": 0.0}
    result = StepResult({}, rewards, [0.0] * 4)
    metrics = step_metrics(Batch(1, episodes, []), result, times, 0, can_score=True, tasks=[*config.tasks, "rare"])
    expected = {"reward/mean": [1.25, 2 / 3, 3], "tokens/masked": [7, 5, 2], "episodes/count": [4, 3, 1]}
    for name, values in expected.items():
        assert [metrics[prefix + name] for prefix in ("", "tasks/math/", "tasks/qa/")] == pytest.approx(values)
    assert metrics["tasks/qa/groups/share"] == 0.25
    assert {name: value for name, value in metrics.items() if "rare" in name} == {"tasks/rare/groups/share": 0}
