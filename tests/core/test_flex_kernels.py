"""FlexAttention's padded lengths and warm-up. On CPUs torch traces it as on a GPU, and runs the trace unfused."""

from functools import partial

import pytest
import reference
import tiny
import torch
from backend_suite import LR, make_episodes, start, train_on, weights_of
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention

from baton.actors.train.warm_up import warm_up
from baton.models.attention import tree
from baton.models.attention.packed import Layer


@pytest.fixture(params=tiny.DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr(tree, "_FLEX_FROM", 64)
    monkeypatch.setattr(tree, "_BLOCK", 64)
    tree._compiled_flex.cache_clear()
    torch._dynamo.reset()
    counters.clear()
    yield request.param
    tree._compiled_flex.cache_clear()


def take_flex(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(tree, "_flex_suits", lambda query, value: True)
        monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses gradients on CPUs
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


def test_after_the_warm_up_no_pack_compiles_and_the_update_is_the_references(model_folder, device, monkeypatch):
    backend, learner = start(
        model_folder(), device, max_tokens_per_microbatch=256, activation_checkpointing=True, algorithm={"kl_coef": 0.1}
    )
    take_flex(device, monkeypatch)
    lengths, flex = set(), tree.TreeAttention._flex
    monkeypatch.setattr(tree.TreeAttention, "_flex", lambda *given: (lengths.add(given[1].shape[1]), flex(*given))[1])
    warm_up(backend, 256)
    assert (lengths, counters["stats"]["unique_graphs"]) == ({128, 256}, 2)

    model = reference.load(model_folder())
    for step, groups in enumerate([1, 2, 5], 1):  # the reference model's passes have no gradient
        episodes = make_episodes(model, [[0.0, 1.0, 0.5]] * groups, lengths=(30, 50, 17, 23), seed=step)
        train_on(learner, episodes, step)
        reference.sgd_step(model, episodes, LR, kl=0.1, start=reference.load(model_folder()))
    assert len(lengths) > 4
    assert counters["stats"]["unique_graphs"] == 2
    assert reference.largest_difference(weights_of(backend), model.state_dict()) < 1e-4


@torch._dynamo.config.patch(recompile_limit=1)
def test_frozen_keys_share_the_kernel_and_torchs_limit_on_kernels_does_not_apply(device, monkeypatch):
    take_flex(device, monkeypatch)
    torch.manual_seed(0)
    layer = Layer(0.2, 40, None, torch.linspace(-1, 3, 4, device=device))
    for length, frozen in [(100, 0), (128, 1), (200, 0)]:
        index = torch.arange(length, device=device)
        inputs = [torch.randn(heads, length, 32, device=device) for heads in (4, 2, 2)]
        trained = [tensor.requires_grad_() for tensor in (inputs[:1] if frozen else inputs)]
        outputs = [tree.TreeAttention(index, 0 * index + length, block)(*inputs, layer) for block in (64, 10**6)]
        found, dense = ([output, *torch.autograd.grad(output.square().sum(), trained)] for output in outputs)
        torch.testing.assert_close(found, dense, atol=1e-4, rtol=1e-4)
    assert counters["stats"]["unique_graphs"] == 2
