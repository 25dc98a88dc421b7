from itertools import combinations, pairwise

import numpy as np
import pytest
import tiny
import torch

from baton.actors.train.batching.packing import assign_ranks, pack_sequences
from baton.models.attention.packed import Layer
from baton.models.attention.tree import TreeAttention
from baton.types import TokenSequence


def random_sequences(rng, count, longest):
    """Each continues a part of an earlier one, so the tree is deep and has duplicates."""
    lists = [[]]
    for _ in range(count):
        stem = lists[rng.integers(len(lists))]
        lists.append(stem[: rng.integers(len(stem) + 1)] + rng.integers(0, 3, rng.integers(2, longest)).tolist())
    masks = [np.r_[False, rng.random(len(ids) - 2) < 0.5, True] for ids in lists[1:]]
    return [TokenSequence(np.array(ids), mask, mask, mask) for ids, mask in zip(lists[1:], masks)]


@pytest.mark.parametrize("seed", range(30))
def test_each_sampled_token_sees_exactly_its_own_context(seed):
    rng = np.random.default_rng(seed)
    sequences, budget = random_sequences(rng, 12, 8), int(rng.integers(0, 60))
    packs = pack_sequences(sequences, budget)
    assert sorted(member for pack in packs for member in pack.members) == list(range(12))
    for pack in packs:
        members = [sequences[member] for member in pack.members]
        assert len(pack.ids) <= budget or len({tuple(s.token_ids[:-1]) for s in members}) == 1
        assert len(pack.ids) == len({tuple(s.token_ids[:n]) for s in members for n in range(1, len(s.token_ids))})
        expected = [s.token_ids[: at + 1].tolist() for s in members for at in np.flatnonzero(s.loss_mask)]
        for source, target, tokens in zip(pack.sources, pack.targets, expected, strict=True):
            seen = np.flatnonzero(pack.ends[: source + 1] > source)
            assert [*pack.ids[seen], target] == tokens
            assert pack.positions[seen].tolist() == list(range(len(seen)))


@pytest.mark.parametrize("seed", range(10))
def test_no_other_cuts_cost_less(seed):
    rng = np.random.default_rng(seed)
    sequences, budget = random_sequences(rng, 8, 8), int(rng.integers(8, 30))
    inputs = sorted(tuple(sequence.token_ids[:-1]) for sequence in sequences)

    def cost(part):
        size = len({ids[:n] for ids in part for n in range(1, len(ids) + 1)})
        return size + budget / 4 if size <= budget or len(part) == 1 else np.inf

    every = ([0, *cuts, 8] for count in range(8) for cuts in combinations(range(1, 8), count))
    least = min(sum(cost(inputs[start:stop]) for start, stop in pairwise(cuts)) for cuts in every)
    assert sum(len(pack.ids) + budget / 4 for pack in pack_sequences(sequences, budget)) == least


def test_packs_are_cut_between_groups_rather_than_through_one():
    replies = [[group] * 50 + [reply] * 11 for group in (1, 2, 3) for reply in range(4, 8)]
    sequences = [TokenSequence(np.array(ids), *[np.arange(61) >= 50] * 3) for ids in replies]
    assert [len(pack.ids) for pack in pack_sequences(sequences, 160)] == [50 + 4 * 10] * 3


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("layer", [Layer(0.2, None, None), Layer(0.2, 150, 1.5)], ids=["plain", "window and cap"])
@pytest.mark.parametrize(("count", "longest"), [(6, 500), (60, 20), (30, 120)])
def test_block_sparse_attention_equals_the_dense_mask(device, layer, count, longest):
    torch.manual_seed(0)
    (pack,) = pack_sequences(random_sequences(np.random.default_rng(0), count, longest), 10**6)
    positions, ends = (torch.tensor(array, device=device) for array in (pack.positions, pack.ends))
    inputs = [torch.randn(heads, len(ends), 32, device=device, requires_grad=True) for heads in (4, 2, 2)]
    upstream = torch.randn(len(ends), 4, 32, device=device)
    outputs = [TreeAttention(positions, ends, block)(*inputs, layer) for block in (10**6, 200)]
    dense, sparse = ([output, *torch.autograd.grad(output, inputs, upstream)] for output in outputs)
    torch.testing.assert_close(sparse, dense, atol=2e-5, rtol=1e-4)


def attention_with_sinks(query, key, value, sinks, positions, ends, window):
    """From the definition: the sink is one more score in the softmax, and its share is thrown away."""
    index = torch.arange(len(ends), device=ends.device)
    visible = (index <= index[:, None]) & (index[:, None] < ends) & (positions[:, None] - positions < (window or 10**6))
    scores = (query @ key.repeat_interleave(2, 0).mT * 0.2).masked_fill(~visible, -torch.inf)
    shares = torch.cat([scores, sinks[:, None, None].expand(-1, len(ends), 1)], -1).softmax(-1)
    return (shares[..., :-1] @ value.repeat_interleave(2, 0)).transpose(0, 1)


def sink_case(device):
    torch.manual_seed(0)
    (pack,) = pack_sequences(random_sequences(np.random.default_rng(0), 12, 90), 10**6)
    tree = [torch.tensor(array, device=device) for array in (pack.positions, pack.ends)]
    inputs = [torch.randn(heads, len(pack.ids), 32, device=device) for heads in (4, 2, 2)]
    return [*inputs, torch.linspace(-1, 5, 4, device=device)], tree


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("block", [10**6, 200], ids=["dense", "sparse"])
def test_attention_sinks_have_the_output_and_gradients_of_their_definition(device, window, block):
    inputs, tree = sink_case(device)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    found = TreeAttention(*tree, block)(*inputs[:3], Layer(0.2, window, None, inputs[3]))
    expected = attention_with_sinks(*(tensor.double() for tensor in inputs), *tree, window).float()
    upstream = torch.randn_like(found)
    found, expected = ([output, *torch.autograd.grad(output, inputs, upstream)] for output in (found, expected))
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)


def after_a_prefix(device, length=300):
    """A tree below a prefix, and inputs for all of its tokens."""
    _, (positions, ends) = sink_case(device)
    prefix = torch.arange(length, device=device)
    tree = torch.cat([prefix, length + positions]), length + torch.cat([torch.full_like(prefix, len(ends)), ends])
    inputs = [torch.randn(heads, len(tree[0]), 32, device=device) for heads in (4, 2, 2)]
    return [*inputs, torch.linspace(-1, 5, 4, device=device)], tree


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("block", [10**6, 200], ids=["dense", "sparse"])
def test_queries_after_a_prefix_have_the_output_and_gradients_of_the_whole_tree(device, window, block):
    inputs, tree = after_a_prefix(device)
    query, key, value, sinks = (tensor.requires_grad_() for tensor in inputs)
    found = TreeAttention(*tree, block)(query[:, 300:], key, value, Layer(0.2, window, None, sinks))
    expected = attention_with_sinks(*(tensor.double() for tensor in inputs), *tree, window).float()[300:]
    upstream = torch.randn_like(found)
    found, expected = ([output, *torch.autograd.grad(output, inputs, upstream)] for output in (found, expected))
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 30])
def test_the_gpu_paths_tiles_cover_what_the_queries_after_a_prefix_see_and_skip_the_prefixs_own(window):
    _, tree = after_a_prefix("cpu")
    attention = TreeAttention(*tree)
    whole, after = (attention._block_mask(window, first).to_dense()[0, 0] for first in (0, 300))
    assert torch.equal(after[2:], whole[2:])
    assert torch.equal(after[:2], torch.eye(len(after), dtype=after.dtype)[:2])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 30])
def test_the_gpu_path_for_sinks_is_right_when_it_is_run_uncompiled(monkeypatch, window):
    from torch.nn.attention import flex_attention

    monkeypatch.setattr("baton.models.attention.tree._compiled_flex", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    inputs, tree = sink_case("cpu")
    found = TreeAttention(*tree)._flex(*inputs[:3], Layer(0.2, window, None, inputs[3]))
    torch.testing.assert_close(found, attention_with_sinks(*inputs, *tree, window), atol=2e-5, rtol=1e-4)
    inputs, tree = after_a_prefix("cpu")
    found = TreeAttention(*tree)._flex(inputs[0][:, 300:], *inputs[1:3], Layer(0.2, window, None, inputs[3]))
    torch.testing.assert_close(found, attention_with_sinks(*inputs, *tree, window)[300:], atol=2e-5, rtol=1e-4)


def test_attention_by_branch_in_bfloat16_is_as_near_float64_as_the_dense_mask_is():
    torch.manual_seed(0)
    (pack,) = pack_sequences(random_sequences(np.random.default_rng(1), 30, 120), 10**6)
    positions, ends = torch.tensor(pack.positions), torch.tensor(pack.ends)
    *given, upstream = (torch.randn(heads, len(ends), 32).bfloat16() for heads in (4, 2, 2, 4))

    def results(dtype, block):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in given]
        output = TreeAttention(positions, ends, block)(*inputs, Layer(0.2, None, None)).transpose(0, 1)
        return torch.cat([output, *torch.autograd.grad(output, inputs, upstream.to(dtype))]).double()

    exact = results(torch.float64, 10**6)
    assert (results(torch.bfloat16, 200) - exact).norm() < 1.5 * (results(torch.bfloat16, 10**6) - exact).norm()


def test_shares_are_consecutive_and_within_one_item_of_equal():
    rng = np.random.default_rng(0)
    for count in (1, 2, 3, 8, 50):
        costs = rng.integers(1, 100, 40)
        shares = assign_ranks(costs.tolist(), count)
        assert (np.diff(shares) >= 0).all()
        assert np.bincount(shares, costs, count).max() <= costs.sum() / count + costs.max()
