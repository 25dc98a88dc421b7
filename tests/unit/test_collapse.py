"""Which alarms a run's curves raise, which step they blame, and that noise raises none."""

import curves
import numpy as np
import pytest
from harness import ROOT

from baton.config.load import load_config
from baton.controller.collapse.watch import LOOKBACK, Watch
from baton.controller.health import Health
from baton.errors import ConfigError

STEPS = np.arange(1, 151)
LEVEL = np.ones(len(STEPS))


def configured(*overrides):
    return load_config(ROOT / "yamls/demo.yaml", overrides)


CONFIG = configured()


def alarms(lines, config=CONFIG):
    watch = Watch(config)
    return [(line["step"], alarm) for line in lines for alarm in watch.add(line)]


def after(step, before, since):
    return np.where(step < STEPS, since, before)


HEALTHY = {
    "level": {"skill": 0 * LEVEL},
    "hard": {"skill": -5 * LEVEL},
    "easy": {"skill": 5 * LEVEL},
    "learning": {"skill": np.linspace(-3, 2, 150), "entropy": np.geomspace(1.2, 0.3, 150)},
    "solved at once": {"skill": np.minimum(STEPS - 4, 6), "entropy": np.maximum(0.6**STEPS, 0.01)},
    "asynchronous": {"skill": np.linspace(-1, 1, 150), "error": 0, "stale_error": np.minimum(STEPS, 20) * 0.002},
    "a small model with a large rate": {"skill": np.linspace(-2, 2, 150), "lr": 3e-3},
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("groups", [1, 4, 64])
def test_a_healthy_noisy_run_raises_no_alarm(name, groups):
    for seed in range(4):
        assert alarms(curves.made_up(seed, groups=groups, **HEALTHY[name])) == []


def test_the_demo_raises_no_alarm_although_its_entropy_goes_to_nothing():
    lines = curves.demo(2e-5)
    assert lines[0]["entropy"] > 100 * lines[-2]["entropy"]
    assert alarms(lines) == []


@pytest.mark.parametrize(("lr", "culprit"), [(1e-2, 1), (3e-4, 2)])
def test_the_demo_with_a_large_rate_is_told_to_lower_it_and_nothing_else(lr, culprit):
    said = []
    watch = Watch(CONFIG)
    health = Health(CONFIG, lambda _, message: said.append(message), lambda: watch.collapse is not None)
    for line in curves.demo(lr):
        said += [alarm.message for alarm in watch.add(line)]
        health.check_step(line)
    assert f"from the update of step {culprit}. Lower train.lr: {lr} is very large" in said[0]
    assert all("Lower train.lr" in message for message in said)
    assert watch.healthy_through == culprit - 1


@pytest.mark.parametrize(
    ("run", "kind", "advice", "is_collapse"),
    [
        ({"skill": after(80, 1, -6)}, "reward_fall", "Lower train.lr", True),
        ({"skill": after(80, -3, -20), "groups": 128}, "reward_fall", "Lower train.lr", True),
        ({"skill": 0 * LEVEL, "entropy": after(80, 1, 0.02)}, "entropy_collapse", "entropy_coef", True),
        ({"skill": 0 * LEVEL, "entropy": after(80, 1, 8)}, "entropy_explosion", "Lower train.lr", True),
        ({"skill": 0 * LEVEL, "grad_norm": np.where(STEPS == 80, 100, 1)}, "gradient_spike", "was clipped", False),
        ({"skill": 0 * LEVEL, "grad_norm": np.where(STEPS == 80, 1, 0.01)}, "gradient_spike", "max_grad_norm", True),
        ({"skill": 0 * LEVEL, "error": after(80, 0.008, 0.08)}, "logprob_drift", "float32", False),
        ({"skill": 0 * LEVEL, "stale_error": after(80, 0.02, 0.3)}, "logprob_drift", "max_staleness", False),
    ],
)
def test_trouble_from_step_80_is_named_soon_and_once(run, kind, advice, is_collapse):
    for seed in range(3):
        ((step, alarm),) = alarms(curves.made_up(seed, **run))
        assert alarm.kind == kind and advice in alarm.message and 80 <= step <= 90
        assert (80 in alarm.suspects and len(alarm.suspects) <= 2) if is_collapse else not alarm.suspects


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        ({"skill": np.linspace(2, -2, 400)}, "reward_fall"),
        ({"skill": np.minimum(np.arange(400) / 30 - 3, 0), "entropy": np.geomspace(1, 0.01, 400)}, "entropy_collapse"),
    ],
)
def test_a_slow_decline_is_a_warning_that_blames_no_step(run, kind):
    ((_, alarm),) = alarms(curves.made_up(0, **run))
    assert alarm.kind == kind and not alarm.suspects


def test_a_fall_is_blamed_on_a_spike_before_it_or_on_every_update_that_it_may_have_sampled():
    spiked = curves.made_up(0, after(80, 1, -6), grad_norm=np.where(STEPS == 77, 100, 1))
    assert [list(alarm.suspects) for _, alarm in alarms(spiked)] == [[], [77]]
    ((_, alarm),) = alarms(curves.made_up(0, after(80, 1, -6)), configured("algorithm.max_staleness=2"))
    assert list(alarm.suspects) == [78, 79, 80]


def test_the_healthy_step_stays_put_until_the_run_recovers():
    lines = curves.made_up(0, np.where((STEPS > 40) & (STEPS <= 90), -6, 1))
    assert [Watch(CONFIG, lines[:count]).healthy_through for count in (40, 50, 90)] == [40 - LOOKBACK, 39, 39]
    recovered = Watch(CONFIG, lines)
    assert recovered.collapse is None and recovered.healthy_through == 150 - LOOKBACK


def test_gradients_that_are_not_finite_are_a_collapse_only_in_a_run_that_may_go_back():
    lines = [{"step": step, "grad_norm": 1.0 if step <= 4 else None} for step in range(1, 8)]
    assert alarms(lines) == []
    ((step, alarm),) = alarms(lines, configured("health.max_rollbacks=1"))
    assert (step, list(alarm.suspects)) == (7, [4])


def test_a_misspelt_metric_for_the_best_checkpoint_is_refused_before_training_or_warned_of():
    with pytest.raises(ConfigError, match="Did you mean 'eval/reward/mean'"):
        Health(configured("checkpoint.keep_highest=eval/reward"), print).check_ranking(
            {"step": 0, "eval/reward/mean": 1}, is_held_out=True
        )
    said = []
    health = Health(configured("checkpoint.keep_lowest=los"), lambda _, message: said.append(message))
    for step in (1, 2):
        health.check_ranking({"step": step, "loss": 1}, is_held_out=False)
    assert len(said) == 1 and "Did you mean 'loss'" in said[0]


def test_the_first_success_on_a_sparse_reward_is_no_spike():
    """Until then only the KL penalty has a gradient, and that grows once the weights have moved."""
    lines = curves.made_up(0, after(40, -30, -5), groups=4)
    norm = 1e-5
    for line in lines:
        line["grad_norm"], norm = (line["grad_norm"], 1e-3) if line["groups/flat"] < 1 else (norm, norm)
    assert norm == 1e-3 and alarms(lines) == []


def test_a_supervised_step_among_rewarded_ones_is_no_spike():
    lines = curves.made_up(0, 0 * LEVEL, grad_norm=0.02)
    lines[49::50] = [{"step": step, "grad_norm": 2.0} for step in (50, 100, 150)]
    assert alarms(lines) == []


def test_groups_that_are_larger_than_the_configs_are_not_counted_as_many():
    for seed in range(30):
        lines = curves.made_up(seed, np.zeros(12), groups=2)
        assert alarms([line | {"episodes/count": 128, "groups/scored": 2} for line in lines]) == []


def test_a_slight_dip_on_a_solved_task_is_no_collapse():
    assert alarms(curves.made_up(0, after(80, 9, 5.3), groups=128)) == []


def test_a_run_that_is_rewarded_only_on_some_steps_can_recover():
    lines = curves.made_up(0, np.where((STEPS > 40) & (STEPS <= 70), -6, 1))
    lines = [line if line["step"] % 3 == 0 else {"step": line["step"], "grad_norm": 1.0} for line in lines]
    assert Watch(CONFIG, lines[:70]).collapse and not Watch(CONFIG, lines).collapse


MIXTURE = """
model: {name: m}
tasks:
  a: {data: {train: a.jsonl}, rewards: [gsm8k]}
  b: {data: {train: b.jsonl}, rewards: [gsm8k]}
"""


def mixed(lines, shares):
    """`shares` gives each task's share for a step. All tasks have the same rewards."""
    for line in lines:
        for task, share in shares(line["step"]).items():
            own = {name: line[name] for name in ("reward/mean", "reward/std", "groups/flat")}
            own = own | {"episodes/count": share * line["episodes/count"]} if share else {}
            line |= {f"tasks/{task}/{name}": value for name, value in (own | {"groups/share": share}).items()}
    return lines


@pytest.mark.parametrize(("top", "of_a", "kinds"), [(1, 0.3, []), (0.3, 1, ["entropy_collapse"])])
def test_whether_a_mixture_is_solved_follows_from_its_tasks_own_pass_rewards(load, top, of_a, kinds):
    overrides = [f"eval.pass_reward={top}", f"tasks.a.eval.pass_reward={of_a}", "tasks.a.weight=7"]
    lines = mixed(curves.made_up(0, 0 * LEVEL, entropy=after(80, 1, 0.02)), lambda _: {"a": 7 / 8, "b": 1 / 8})
    assert [alarm.kind for _, alarm in alarms(lines, load("", *overrides, base=MIXTURE))] == kinds


def test_a_schedule_that_turns_to_a_task_with_less_entropy_is_no_collapse_but_a_later_fall_is(load):
    config = load("", "tasks.a.weight={40: 1, 41: 0}", "tasks.b.weight={40: 0, 41: 1}", base=MIXTURE)
    lines = curves.made_up(0, 0 * LEVEL, entropy=after(40, 3, after(80, 0.3, 0.01)))
    ((_, alarm),) = alarms(mixed(lines, lambda step: {"a": step <= 40, "b": step > 40}), config)
    assert alarm.kind == "entropy_collapse" and 80 in alarm.suspects


def test_a_harder_task_that_joins_at_a_resume_is_no_collapse(load):
    lines = mixed(
        curves.made_up(0, after(80, 1, -6)), lambda step: {"a": 1} if step <= 80 else {"a": 1 / 8, "b": 7 / 8}
    )
    assert alarms(lines, load("", "tasks.b.weight=7", base=MIXTURE)) == []
