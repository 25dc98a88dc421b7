import pytest

from baton.controller.cluster.memory.settings import MemoryPlan
from baton.controller.cluster.placement import Placement
from baton.controller.outputs.microbatch_size import MicrobatchSize
from baton.controller.outputs.run_folder import RunFolder


@pytest.mark.parametrize(
    ("change", "plan", "tokens"),
    [
        ("train.lr=0.5", {"train.max_tokens_per_microbatch": 1000}, 300),
        ("train.max_tokens_per_microbatch=900", {}, 900),
        ("train.replicas=2", {"train.max_tokens_per_microbatch": 1000}, 1000),
        ("train.lr=0.5", {"train.max_tokens_per_microbatch": 2000}, 2000),  # on larger cards
    ],
)
def test_a_later_fleet_gets_the_size_that_fitted_unless_its_settings_differ(load, tmp_path, change, plan, tokens):
    (tmp_path / "run").mkdir()
    said = []

    def start_fleet(settings, *changes):
        config = load("", f"output_dir={tmp_path / 'run'}", *changes)
        size = MicrobatchSize(config, RunFolder(config), lambda kind, message: said.append(message))
        placement = size.apply(Placement("torch", [], [], False, memory=MemoryPlan(settings)))
        return size, placement.memory.apply(config).train.microbatch_tokens

    size, first = start_fleet({"train.max_tokens_per_microbatch": 1000})
    size.note_step({"step": 6})
    assert first == 1000 and not said
    size.note_step({"step": 7, "memory/retries": 2, "memory/microbatch_tokens": 300})
    assert "ran out of memory at step 7" in said.pop()
    assert start_fleet(plan, change)[1] == tokens
    assert len(said) == (tokens == 300)


def test_a_mixture_forgets_the_size_when_its_longest_replies_get_shorter(load, tmp_path):
    def start_fleet(tokens):
        task = f"{{data: {{train: a.jsonl}}, rewards: [gsm8k], rollout: {{max_new_tokens: {tokens}}}}}"
        config = load("", f"output_dir={tmp_path / 'run'}", base=f"model: {{name: m}}\ntasks: {{a: {task}}}\n")
        size = MicrobatchSize(config, RunFolder(config), lambda kind, message: None)
        return size, size.apply(Placement("torch", [], [], False, memory=MemoryPlan({}))).memory.settings

    (tmp_path / "run").mkdir()
    start_fleet(900)[0].note_step({"step": 7, "memory/retries": 2, "memory/microbatch_tokens": 300})
    assert [start_fleet(tokens)[1] for tokens in (900, 100)] == [{"train.max_tokens_per_microbatch": 300}, {}]
