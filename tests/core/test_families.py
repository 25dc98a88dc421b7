"""Every family in tests/families.py, in the trainer and in the built-in engine, against plain transformers."""

import functools
import traceback
from pathlib import Path
from typing import NamedTuple

import families
import numpy as np
import pytest
import reference
import tiny
import torch
import torch.distributed as dist
from backend_suite import as_batch, on_ranks, start, train_on
from engine_suite import Rig

from baton.actors.rollout.engines.interface import Request
from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.actors.train import export
from baton.actors.train.batching.packing import pack_sequences

pytestmark = pytest.mark.slow  # together they take a minute, and share their references
every_family = pytest.mark.parametrize("family", families.WITH_SIBLINGS)

LR = 0.1


def has_experts(family):
    return family in families.SIBLINGS or "num_experts_per_tok" in families.LANGUAGE_MODELS[family]


def words(count, seed):
    return np.random.default_rng(seed).integers(10, 300, count).tolist()


PROMPT = words(70, 0)  # longer than any window, and than a delta net's chunk of 64
# A group is a list of (reward, sequences). A sequence alternates between given tokens and sampled ones.
GROUPS = [
    [
        (1.0, [(PROMPT, [2, *words(99, 1)])]),  # long enough for an attention call of its own
        (0.0, [(PROMPT, [2, *words(99, 1)[:57], 3, 4, 0])]),  # leaves that reply at 128, where a chunk ends
        (0.3, [(PROMPT, [0])]),
        (0.6, [(PROMPT, [3, 0])]),  # shorter than a convolution
        # Two turns, and a third whose context has lost part of the first, as when a template drops old reasoning.
        (0.1, [(PROMPT, [4, 5, 6, 0], words(5, 2), [7, 0]), ([*PROMPT, 4, 5, 0, *words(9, 3)], [8, 9, 0])]),
    ],
    [  # shares a system prompt with the first group
        (0.0, [(PROMPT[:19] + words(4, 4), [2, *words(11, 5)])]),
        (1.0, [(PROMPT[:19] + words(4, 4), [3, *words(6, 6)])]),
    ],
    [  # shares nothing, and forks before a convolution has filled
        (1.0, [([1, 0], [2, *words(17, 7)])]),
        (0.0, [([1, 0], [3, 5, 0])]),
    ],
]


def make_episodes(logprobs=lambda ids: [0.0] * (len(ids) - 1)):
    def sequence(parts):
        ids = [token for part in parts for token in part]
        mask = [number % 2 for number, part in enumerate(parts) for _ in part]
        return {"token_ids": ids, "loss_mask": mask, "logprobs": [0.0, *logprobs(ids)], "versions": [0] * len(ids)}

    return [
        {"group": group, "index": index, "reward": reward, "sequences": list(map(sequence, sequences))}
        for group, members in enumerate(GROUPS)
        for index, (reward, sequences) in enumerate(members)
    ]


class Step(NamedTuple):
    """A step that plain transformers made."""

    folder: str
    episodes: list[dict]
    before: dict[str, torch.Tensor]
    after: dict[str, torch.Tensor]


@pytest.fixture(scope="module")
def plain_step(model_folder):
    @functools.cache
    def make(family, stored):
        folder = model_folder(family, stored=stored)
        model = reference.load_published(folder)
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with torch.no_grad():
            episodes = make_episodes(lambda ids: reference.logprobs(model, ids).tolist())
        reference.sgd_step(model, episodes, LR)
        return Step(folder, episodes, before, model.state_dict())

    return make


def train_and_export(folder, episodes, dtype, target, **train):
    """Returns the step's metrics."""
    backend, learner = start(folder, dtype=dtype, lr=LR, **train)
    metrics = train_on(learner, episodes).metrics
    for name, data in export.model_files(backend, leader=not dist.is_initialized() or dist.get_rank() == 0):
        Path(target, name).write_bytes(data)
    return metrics | {"supports_packing": backend.policy.supports_packing, "path": backend.policy.path}


def update_errors(step, exported):
    """For each tensor that should move, how far off it is and how far it should have moved. No other may move."""
    found, errors = reference.load_published(exported).state_dict(), {}
    assert found.keys() == step.after.keys()
    for name, expected in step.after.items():
        if torch.equal(expected, step.before[name]):
            assert torch.equal(found[name], expected), name
        else:
            errors[name] = (found[name] - expected).norm().item(), (expected - step.before[name]).norm().item()
    return errors


def check_float32_step(step, metrics, exported):
    assert metrics["logprob_error/max"] < 1e-4
    for name, (error, update) in update_errors(step, exported).items():
        rounding = torch.finfo(torch.float32).eps * step.after[name].norm()
        assert error < 1e-3 * update + rounding, name
    assert metrics["supports_packing"]
    assert metrics["tokens/packed"] < 0.6 * metrics["tokens/unpacked"]


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
@every_family
def test_a_step_on_one_rank_is_the_plain_one(plain_step, tmp_path, family, stored):
    step = plain_step(family, stored)
    check_float32_step(step, train_and_export(step.folder, step.episodes, "float32", tmp_path), tmp_path)


@every_family
def test_a_step_in_small_microbatches_that_carry_their_prompt_is_the_plain_one(plain_step, tmp_path, family):
    step = plain_step(family, "float32")
    settings = {"max_tokens_per_microbatch": 1, "activation_checkpointing": True}
    metrics = train_and_export(step.folder, step.episodes, "float32", tmp_path, **settings)
    if "recurrent state" in metrics["path"].features:
        assert not metrics["path"].carries_prefixes
    else:
        check_float32_step(step, metrics, tmp_path)


def train_all(jobs, scratch):
    """Each job's metrics, or its traceback, so that one family's failure does not hide the others' results."""
    results = {}
    for case, job in jobs.items():
        try:
            results[case] = train_and_export(*job)
        except Exception:
            results[case] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def on_two_ranks(request, plain_step, tmp_path_factory):
    """on_two_ranks(family, stored, dtype) is a step's metrics and export.

    One pair of processes makes the steps of all the selected tests, since starting it takes longer than a step.
    """
    jobs = {}
    for test in request.session.items:
        if "on_two_ranks" in test.fixturenames:
            family, stored, dtype = map(test.callspec.params.get, ("family", "stored", "dtype"))
            step = plain_step(family, stored)
            jobs[family, stored, dtype] = step.folder, step.episodes, dtype, tmp_path_factory.mktemp("export")
    results, _ = on_ranks(2, train_all, jobs)

    def result(*case):
        assert not isinstance(results[case], str), results[case]
        return results[case], jobs[case][-1]

    return result


@pytest.mark.parametrize(("stored", "dtype"), [("float32", "float32"), ("bfloat16", "float32")])
@every_family
def test_a_step_on_two_ranks_is_the_plain_one(plain_step, on_two_ranks, family, stored, dtype):
    check_float32_step(plain_step(family, stored), *on_two_ranks(family, stored, dtype))


@pytest.mark.parametrize(("stored", "dtype"), [("bfloat16", "bfloat16")])
@every_family
def test_a_bfloat16_step_on_two_ranks_is_about_as_close_as_a_plain_one(plain_step, on_two_ranks, family, stored, dtype):
    step, (metrics, exported) = plain_step(family, stored), on_two_ranks(family, stored, dtype)
    assert metrics["supports_packing"]
    assert 1e-4 < metrics["logprob_error/mean"] < 0.05
    error, update = np.linalg.norm(list(update_errors(step, exported).values()), axis=0)
    plain = reference.load_published(step.folder, torch.bfloat16)
    reference.sgd_step(plain, step.episodes, 0.0)
    gaps = [
        (step.before[name] - LR * parameter.grad.double() - step.after[name]).norm().item()
        for name, parameter in plain.named_parameters()
        if parameter.grad is not None
    ]
    rerouting = 0.2 if has_experts(family) else 0  # rounding sends a token that is near a tie to another expert
    assert error < 2 * np.linalg.norm(gaps) + rerouting * update


def pack_of(episodes):
    """One pack of them all, and the episode of each of its trained tokens."""
    _, fetch = as_batch(episodes)
    sequences = [sequence for transcript in fetch(range(len(episodes))) for sequence in transcript.sequences]
    owners = np.repeat(range(len(episodes)), [len(episode["sequences"]) for episode in episodes])
    (pack,) = pack_sequences(sequences, budget=4096)
    return pack, np.repeat(owners[pack.members], [sequences[member].loss_mask.sum() for member in pack.members])


@every_family
def test_changing_one_episode_moves_no_other(model_folder, family):
    """An expert multiplies all its tokens at once, and a kernel may round by their number. So a mixture's log-probs
    may move by rounding. What is exact for every family is that the others' gradient to the changed tokens is 0.
    """
    policy, embedded = start(model_folder(family, stored="bfloat16"))[0].policy, []
    assert policy.supports_packing
    policy.model.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output))
    rounding = 1e-5 if has_experts(family) else 0
    pack, owners = pack_of(make_episodes())
    before = policy(pack).logprobs
    for changed in (0, 5, 7):  # one in each group, with neighbours after it in the pack
        episodes = make_episodes()
        episodes[changed]["sequences"][0]["token_ids"][-8:] = range(301, 309)
        other_pack, _ = pack_of(episodes)
        after = policy(other_pack).logprobs
        assert (after - before)[owners == changed].abs().max() > 0.1
        assert (after - before)[owners != changed].abs().max() <= rounding
        (gradient,) = torch.autograd.grad(after[owners != changed].sum(), embedded[-1])
        reached = gradient[0].any(1).numpy()
        assert reached.any()
        assert not reached[other_pack.ids != pack.ids].any()


@every_family
def test_the_engine_batches_and_its_logprobs_are_the_plain_ones(model_folder, family):
    folder = model_folder(family, stored="bfloat16")
    make_engine = functools.partial(TorchEngine, tiny.config(folder).model, torch.device("cpu"))
    rig, passes = Rig(make_engine, folder, 1e-4, load=reference.load_published), []

    def sample(prompts):
        requests = [Request(prompt, 12 - i, 1.0, (i,), has_next_turn=True) for i, prompt in enumerate(prompts)]
        replies = rig.sample(*requests)
        assert max(rig.gap(request, tokens).max() for request, tokens in zip(requests, replies)) < rig.tolerance
        return [prompt + [token.id for token in tokens] for prompt, tokens in zip(prompts, replies)]

    with rig.engine.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(None)):
        first, second, *_ = sample([PROMPT, PROMPT, PROMPT, [1, 0], [9]])
    assert len(passes) == 12  # as many as the longest reply has tokens
    assert rig.engine.counters()["prefilled_tokens"] == len(PROMPT) + 2 + 1
    # A next turn, one whose context has lost the end of its reply, and a new prompt that starts like an old one.
    sample([first + words(5, 2), second[:-4] + words(3, 3), PROMPT[:19] + words(4, 4)])
    rig.close()
