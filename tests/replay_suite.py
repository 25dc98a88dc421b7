"""Routing replay: each family's gate weights written again in float64, and what an engine that records must do."""

import asyncio
from contextlib import aclosing, contextmanager

import families
import numpy as np
import reference
import torch
from engine_suite import PROMPT

from baton.actors.rollout.engines.interface import Request
from baton.actors.rollout.episodes.conversation import Conversation
from baton.actors.rollout.episodes.prompting import Context, Prompter
from baton.config.schema import ModelConfig
from baton.models.text.chat import ChatFormat

_GROUPED = {"num_hidden_layers": 3, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}  # the first layer is dense
MIXTURES = {
    "qwen3_moe": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "norm_topk_prob": True},
    "qwen3_next": {},
    "deepseek_v3": _GROUPED,
    "glm4_moe": _GROUPED,
    "gpt_oss": {},
    "gemma4": families.GEMMA_EXPERTS,
}
TOOL_RESULT = list(range(200, 219))


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def experts_modules(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Experts")]


def gate_weights(router, states, chosen):
    """From the router's parameters, as each family's paper or model card defines them."""
    kind = type(router).__name__
    states = states.reshape(len(chosen), -1)
    if kind.startswith("Gemma4"):
        normed = states * (states.square().mean(-1, keepdim=True) + router.eps).rsqrt()
        logits = router.proj(normed * router.scale / states.shape[1] ** 0.5)
        return logits.gather(1, chosen).softmax(-1) * router.per_expert_scale[chosen]
    logits = states @ router.weight.to(states.dtype).T
    if kind.startswith("GptOss"):
        return (logits + router.bias).gather(1, chosen).softmax(-1)
    assert router.norm_topk_prob
    if kind.startswith("Qwen3"):
        return logits.gather(1, chosen).softmax(-1)
    affinities = logits.gather(1, chosen).sigmoid()
    return router.routed_scaling_factor * affinities / affinities.sum(-1, keepdim=True)


@contextmanager
def replaying(model, records):
    """Each forward pass takes the next of the `records`, or None to route freely. Yields the routers' own choices."""
    records, current, preferred = iter(records), [None], []

    def next_record(*_):
        current[0] = next(records)
        preferred.append([])

    def route(router, inputs, outputs):
        layer = len(preferred[-1])
        preferred[-1].append(outputs[2][:-1].sort().values.numpy())
        if current[0] is None:
            return outputs
        chosen = torch.cat([torch.tensor(current[0][:, layer]).long(), outputs[2][-1:]])
        return outputs[0], gate_weights(router, inputs[0], chosen), chosen

    hooks = [model.register_forward_pre_hook(next_record), *(r.register_forward_hook(route) for r in routers(model))]
    try:
        yield preferred
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def own_experts(model, ids, record=None):
    """[tokens - 1, layers, k], sorted: what the routers choose, or would have chosen in a replay of `record`."""
    with replaying(model, [record]) as preferred:
        reference.logprobs(model, list(ids))
    return np.stack(preferred[0], axis=1)


def conversation(rig, *seed):
    prompter = Prompter(ChatFormat(ModelConfig(name=rig.folder)))
    return Conversation(rig.engine, prompter, seed, temperature=1.0, has_next_turn=True)


async def reply(talk, ids, max_tokens=6):
    return (await talk.reply(Context([], [], {}, "", ids), max_tokens)).ids


def sample_groups(rig, rewards):
    """Episodes as dicts with `experts`. Every other one has a second turn, after a tool's result."""

    async def play(group, index, reward):
        talk = conversation(rig, group, index)
        ids = await reply(talk, [*PROMPT[:20], 60 + group, 7])
        if index % 2:
            await reply(talk, ids + TOOL_RESULT)
        sequences = [sequence.as_json() | {"experts": sequence.experts} for sequence in talk.sequences()]
        return {"group": group, "index": index, "reward": reward, "sequences": sequences}

    async def all_at_once():
        members = [(group, *member) for group, scores in enumerate(rewards) for member in enumerate(scores)]
        return await asyncio.gather(*(play(*member) for member in members))

    return rig.run(all_at_once())


class RecordingSuite:
    """A test module subclasses this and supplies `rig`, whose engine records experts."""

    def test_the_record_is_the_models_choice_for_prompts_replies_and_tool_results(self, rig):
        for _ in ("computed", "from the prefix cache"):
            for episode in sample_groups(rig, [[0, 0, 0], [0, 0]]):
                (sequence,) = episode["sequences"]
                assert sequence["experts"].dtype == np.uint8
                assert np.array_equal(sequence["experts"], own_experts(rig.model, sequence["token_ids"]))

    def test_branches_and_a_rewritten_history_each_get_a_whole_record(self, rig):
        talk = conversation(rig, 1)
        first = rig.run(reply(talk, PROMPT))
        for ids in (first + TOOL_RESULT, first + TOOL_RESULT[::-1], PROMPT[:9] + TOOL_RESULT):
            rig.run(reply(talk, ids))
        assert [len(turn.tokens[0].experts) for turn in talk.turns] == [len(PROMPT), 20, 20, 28]
        assert len(talk.sequences()) == 3
        for sequence in talk.sequences():
            assert np.array_equal(sequence.experts, own_experts(rig.model, sequence.token_ids))

    def test_a_token_keeps_its_first_experts_when_newer_weights_read_it_again(self, rig):
        talk, old = conversation(rig, 2), rig.model
        first = rig.run(reply(talk, PROMPT))
        rig.change_weights()
        rig.run(rig.send(rig.weights()))
        ids = rig.run(reply(talk, first + TOOL_RESULT))
        before, after = own_experts(old, ids), own_experts(rig.model, ids)
        read = len(first) - 1
        assert not np.array_equal(before[:read], after[:read])
        assert np.array_equal(talk.sequences()[0].experts, np.concatenate([before[:read], after[read:]]))

    def test_a_request_that_an_update_restarts_and_its_reader_cancels_has_every_tokens_experts(self, rig):
        old = rig.model
        rig.change_weights()
        weights = rig.weights()

        async def scenario():
            await rig.connect()
            async with aclosing(rig.engine.generate(Request(PROMPT, 450, 1.0, (3,)))) as stream:
                tokens = [await anext(stream), await anext(stream)]
                await rig.send(weights)
                while sum(token.version == rig.version for token in tokens) < 4:
                    tokens.append(await anext(stream))
            return tokens

        tokens = rig.run(scenario())
        ids = PROMPT + [token.id for token in tokens]
        read = len(ids) - 5
        expected = np.concatenate([own_experts(old, ids)[:read], own_experts(rig.model, ids)[read:]])
        assert np.array_equal(np.sort(np.concatenate([token.experts for token in tokens])), expected)
