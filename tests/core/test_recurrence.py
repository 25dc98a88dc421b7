"""Recurrent layers in prefix trees and in the batch decoder."""

import sys

import numpy as np
import pytest
import reference
import tiny
import torch
from test_packing import random_sequences

from baton.actors.train.batching.packing import pack_sequences
from baton.actors.train.policy import Policy
from baton.models.loading import load_model
from baton.models.recurrence import kernels
from baton.models.recurrence.tree import TreeRecurrence
from baton.types import TokenSequence

HYBRIDS = ["qwen3_next", "lfm2", "granitemoehybrid"]


class RunningHash:
    """A scan whose every output tells the exact tokens before it, in their order."""

    def __init__(self):
        self.shapes = []

    def run(self, inputs, state):
        (values,) = inputs
        self.shapes.append(tuple(values.shape))
        outputs = [torch.zeros_like(values[:, 0]) if state is None else state]
        for column in values.unbind(1):
            outputs.append((outputs[-1] * 31 + column + 1) % 1_000_000_007)
        return torch.stack(outputs[1:], 1), outputs[-1]


def scan_pack(pack, scan):
    return TreeRecurrence(pack.positions, torch.device("cpu"))(scan, [torch.tensor(pack.ids)])


@pytest.mark.parametrize("seed", range(20))
def test_each_token_is_scanned_after_exactly_its_own_context(seed):
    sequences = random_sequences(np.random.default_rng(seed), 15, [10, 70, 200][seed % 3])
    (pack,) = pack_sequences(sequences, 10**6)
    expected = []
    for sequence in (sequences[member] for member in pack.members):
        alone, _ = RunningHash().run([torch.tensor(sequence.token_ids)[None]], None)
        expected += alone[0, np.flatnonzero(sequence.loss_mask) - 1].tolist()
    assert scan_pack(pack, RunningHash())[pack.sources].tolist() == expected


def test_a_groups_prompt_is_scanned_once_and_its_replies_in_one_call():
    replies = [[1] * (3 + i) + [2] * (40 - i) for i in range(8)]  # they part one by one
    sequences = [TokenSequence(np.array([0] * 650 + reply), *[np.arange(693) >= 650] * 3) for reply in replies]
    scan = RunningHash()
    scan_pack(*pack_sequences(sequences, 10**6), scan)
    assert scan.shapes == [(1, 640), (8, 10 + 42)]


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_deep_tree_has_the_plain_logprobs_and_gradient(model_folder, family, device):
    sequences = random_sequences(np.random.default_rng(3), 8, 120)
    for sequence in sequences:  # or a delta net's keys would be all but parallel
        sequence.token_ids += 3 * (np.arange(len(sequence.token_ids)) % 97)
    (pack,) = pack_sequences(sequences, 10**6)
    policy = Policy(load_model(tiny.config(model_folder(family)).model, torch.float32), 1.0).probe().to(device)
    plain = reference.load(model_folder(family))
    members = [sequences[member] for member in pack.members]
    expected = torch.cat([reference.logprobs(plain, s.token_ids)[s.loss_mask[1:]] for s in members])
    found = policy(pack).logprobs
    assert (found.cpu() - expected).abs().max() < 1e-4
    found.mean().backward()
    expected.mean().backward()
    for ours, theirs in zip(policy.model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-9


def test_an_installed_gpu_kernel_is_used_on_gpus_alone(monkeypatch):
    """transformers' own decorator, with a package that stands for flash-linear-attention."""
    from transformers.integrations import use_kernel_func_from_hub_with_fallback

    class OnGpu(torch.Tensor):
        is_cuda = True

    package = type(sys)("gpu_kernels")
    package.scan = lambda values: "the package's"
    monkeypatch.setitem(sys.modules, "gpu_kernels", package)
    kernel = use_kernel_func_from_hub_with_fallback("scan", "gpu_kernels")(lambda values: "torch's")
    assert kernel(torch.ones(1)) == "the package's"
    wrapper = kernels._Wrapper(kernel)
    assert (wrapper(torch.ones(1)), wrapper(torch.ones(1).as_subclass(OnGpu))) == ("torch's", "the package's")
