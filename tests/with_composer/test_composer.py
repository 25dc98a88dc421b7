from signal import SIGINT, SIGTERM, getsignal

import pytest
import reference
import tiny
import torch
from backend_suite import check_backend, on_ranks, start
from harness import LR, ROOT, baton, settings
from memory_suite import check_leaving, check_limits, check_updates, collect_faster
from post_training_suite import check_refusals, check_starting_adapter, save_adapter
from preset_suite import check_case, check_lora
from truncation_suite import check_truncated_updates

from baton.actors.train.backends.composer_parts import build_parts, import_composer
from baton.actors.train.parallel.sharding import local_shard
from baton.config.schema import ComposerConfig
from baton.errors import ConfigError

PARTS = """
from composer import Algorithm, Callback, Event

class Double(Algorithm):
    def match(self, event, state):
        return event == Event.AFTER_LOSS
    def apply(self, event, state, logger):
        state.loss = state.loss * 2

class Count(Callback):
    fits = 0
    def fit_start(self, state, logger):
        self.fits += 1
    def batch_end(self, state, logger):
        logger.log_metrics({"fits": self.fits, "progress": float(state.get_elapsed_duration())})
"""


def conformance(folders, device, fsdp, scratch):
    options = {"backend": "composer", "composer": ComposerConfig(fsdp=fsdp)}
    for i, folder in enumerate(folders):
        check_backend(folder, f"{scratch}/{i}", device, **options)
    check_case("ppo", folders[0], device, 30, scratch, **options)
    check_lora(folders[0], device, scratch, **options)
    check_truncated_updates(folders[0], device, **options)
    check_refusals(folders[0], device=device, lr=0.1, **options)
    adapter = save_adapter(folders[0], f"{scratch}/adapter-{torch.distributed.get_rank()}")
    check_starting_adapter(folders[0], adapter, device=device, lr=0.1, **options)
    if torch.distributed.get_world_size() > 1:
        collect_faster()
        check_updates(folders[0], **options)
        check_limits(folders[0], **options)
        check_leaving(folders[0], f"{scratch}/leaving", **options)
    parameters = list(start(folders[0], device, **options)[0].policy.parameters())
    return sum(local_shard(p).numel() for p in parameters) / sum(p.numel() for p in parameters)


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_one_rank_makes_the_reference_update(model_folder, device):
    folders = [model_folder("llama"), model_folder("gpt2")]  # GPT-2 has dropout, which Composer would turn on
    assert on_ranks(1, conformance, folders, device, {}, backend="nccl" if device == "cuda" else "gloo") == [1]


@pytest.mark.parametrize(("fsdp", "share"), [({}, 0.5), (None, 1)], ids=["fsdp2", "ddp"])
def test_two_ranks_make_the_reference_update(model_folder, fsdp, share):
    assert on_ranks(2, conformance, [model_folder()], "cpu", fsdp) == pytest.approx([share] * 2, abs=0.01)


def test_composer_with_vllm_runs_the_users_algorithm_callback_and_scheduler(model_folder, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    composer = {
        "algorithms": {f"{tmp_path}/parts.py:Double": None},
        "callbacks": {f"{tmp_path}/parts.py:Count": {}, "lr_monitor": {}},
        "schedulers": {"constant": {"alpha": 0.25}},
    }
    train = {"backend": "composer", "replicas": 2, "composer": composer, "steps": 4}
    with baton("train", settings(tmp_path, model_folder(), train=train, rollout={"engine": "vllm"})) as run:
        assert run.status() == 0
    lines = reference.records(tmp_path / "run/metrics.jsonl")
    assert [(line["composer/fits"], line["composer/progress"]) for line in lines] == [
        (1, step / 4) for step in range(1, 5)
    ]
    assert lines[0]["composer/lr-SGD/group0"] == LR / 4
    model = reference.load(model_folder())
    for step in range(1, 5):  # twice the loss at a quarter of the rate
        gap, _ = reference.sgd_step(model, reference.records(tmp_path / f"run/episodes/{step:06d}.jsonl"), LR / 2)
        assert gap < 1e-3
    assert reference.largest_difference(reference.load(tmp_path / "run/model").state_dict(), model.state_dict()) < 1e-4


def test_importing_composer_leaves_the_signal_handlers_alone():
    import_composer()
    assert not any("composer" in getattr(getsignal(number), "__module__", "") for number in (SIGTERM, SIGINT))


def test_an_unknown_part_is_refused_with_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean 'GradientClipping'"):
        build_parts(ComposerConfig(algorithms={"GradientCliping": {}}))


def test_the_guides_conversion_of_weight_decay_gives_decoupled_adamws_update(model_folder):
    assert "`decoupled_adamw`'s `weight_decay` / `lr` | `train.weight_decay`" in (ROOT / "docs/moving.md").read_text()
    lr, decay = 1e-3, 5e-4
    optimizer = start(model_folder(), optimizer="adamw", lr=lr, weight_decay=decay / lr)[0].optimizer
    ours = optimizer.param_groups[0]["params"][0]
    theirs = ours.detach().clone().requires_grad_()
    ours.grad, theirs.grad = torch.ones_like(ours), torch.ones_like(theirs)
    optimizer.step()
    import_composer().optim.DecoupledAdamW([theirs], lr, weight_decay=decay).step()
    assert (ours - theirs).abs().max() < 1e-6
