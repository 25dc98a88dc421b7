"""What every engine must do. A test module subclasses EngineSuite and supplies the `rig` fixture."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
import reference
import tiny
import torch

from baton.actors.rollout.engines.interface import Request
from baton.actors.weights.adapters import adapter_weights, factor_names
from baton.actors.weights.link import Link, host_store, send_weights
from baton.errors import WeightUpdateError

PROMPT = list(range(20, 60))
VLLM_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


class Rig:
    """An engine on its own event loop, with the trainer's end of its link and a float64 copy of its model."""

    def __init__(self, make_engine, folder, tolerance, device="cpu", file_layout=False, load=reference.load):
        self.folder, self.tolerance, self.device = folder, tolerance, torch.device(device)
        self.file_layout, self.load = file_layout, load
        self.runner, self.model, self.version, self.link = asyncio.Runner(), load(folder), 0, None
        self.run = self.runner.run

        async def start():
            self.engine = await asyncio.to_thread(make_engine)

        self.run(start())

    async def collect(self, request):
        return [token async for token in self.engine.generate(request)]

    async def collect_across_update(self, request, weights):
        await self.connect()
        stream = self.engine.generate(request)
        first = await anext(stream)
        await self.send(weights)
        return [first] + [token async for token in stream]

    def sample(self, *requests):
        async def all_at_once():
            return await asyncio.gather(*map(self.collect, requests))

        return self.run(all_at_once())

    def gap(self, request, tokens, model=None):
        with torch.no_grad():
            expected = reference.logprobs(
                model or self.model, request.prompt + [t.id for t in tokens], request.temperature or 1
            )
        return (expected[-len(tokens) :] - torch.tensor([t.logprob for t in tokens])).abs()

    def change_weights(self):
        self.model, self.version = self.load(self.folder), self.version + 1
        torch.manual_seed(self.version)
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).float())

    def weights(self):
        from transformers.core_model_loading import revert_weight_conversion

        tensors, names = self.model.state_dict(), {}
        for name, tensor in (revert_weight_conversion(self.model, tensors) if self.file_layout else tensors).items():
            names.setdefault((tensor.data_ptr(), tensor.shape), ([], tensor.detach().float().to(self.device)))[
                0
            ].append(name)
        return list(names.values())

    async def connect(self):
        if self.link is None:
            store, address = host_store("127.0.0.1", 120)
            hosting = asyncio.to_thread(Link, store, 0, self.engine.ranks + 1, "127.0.0.1", self.device, 120)
            self.link, _ = await asyncio.gather(hosting, self.engine.connect(address, "127.0.0.1", 120))

    async def send(self, weights):
        await self.connect()
        sending = asyncio.to_thread(send_weights, weights, self.version, {0: self.link}, 40_000)
        (receipt, broken), receipts = await asyncio.gather(sending, self.engine.load_weights())
        assert not broken
        assert receipts == [receipt] * self.engine.ranks

    def close(self):
        self.run(self.engine.close())
        self.runner.close()


def change_adapter(backend):
    with torch.no_grad():
        for factor in backend.trained().values():
            factor.add_(0.05 * torch.randn_like(factor))


def check_incomplete_adapter(rig, backend):
    *others, (names, _) = adapter_weights(backend)
    with pytest.raises(WeightUpdateError, match=names[0]):
        rig.run(rig.send(others))


def small_update_model(folder):
    """A bfloat16 model whose linear weights are all at least 1/32 in size, so that adding under 2**-14 changes none."""
    model = reference.load(tiny.save_model(folder, hidden_size=512, intermediate_size=512, initializer_range=0.01))
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            weight.data = torch.copysign(weight.abs() + 1 / 32, weight)
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder)


def check_small_update(rig):
    """For an engine with adapters of rank 1 on a `small_update_model`. The update raises one token's log-prob."""
    request = Request(PROMPT, 1, 0.0, (0,), top_logprobs=5)
    ((before,),) = rig.sample(request)
    model = rig.load(rig.folder).requires_grad_()
    start = reference.logprobs(model, [*PROMPT, before.id])[-1]
    start.backward()
    update = []
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            left, _, right = torch.svd_lowrank(layer.weight.grad, 4)
            a, b = right.T[:1].sign(), 1.75 * 2**-15 * left[:, :1].sign()
            update += [([n], factor.to(rig.device, torch.bfloat16)) for n, factor in zip(factor_names(name), (a, b))]
            assert torch.equal((layer.weight + b @ a).bfloat16(), layer.weight.bfloat16())  # merged, it is gone
            layer.weight.data += b @ a
    rig.run(rig.send(update))
    ((after,),) = rig.sample(request)
    expected = (reference.logprobs(model, [*PROMPT, before.id])[-1] - start).item()
    assert expected > 0.05
    assert dict(after.top)[before.id] - before.logprob == pytest.approx(expected, rel=0.3)


class EngineSuite:
    @pytest.mark.parametrize("temperature", [1.0, 0.6])
    def test_logprobs_are_the_models_at_the_sampling_temperature(self, rig, temperature):
        prompts = [PROMPT, PROMPT, [*PROMPT[:30], 7, 8], [9], PROMPT + PROMPT]
        requests = [Request(prompt, 4 + 3 * i, temperature, (i,)) for i, prompt in enumerate(prompts)]
        for request, tokens in zip(requests, rig.sample(*requests)):
            assert len(tokens) == request.max_tokens
            assert rig.gap(request, tokens).max() < rig.tolerance

    def test_a_seed_decides_its_sample_whatever_else_is_running(self, rig):
        requests = [Request(PROMPT, 8, 1.0, (5, i)) for i in range(4)]
        together = [[token.id for token in tokens] for tokens in rig.sample(*requests)]
        assert len(set(map(tuple, together))) == 4
        assert [token.id for token in rig.sample(requests[2])[0]] == together[2]

    def test_a_stop_token_ends_the_sample_and_is_part_of_it(self, rig):
        request = Request(PROMPT, 12, 1.0, (1,))
        ids = [token.id for token in rig.sample(request)[0]]
        stopped = rig.sample(replace(request, stop_ids=frozenset({ids[5]})))[0]
        assert [token.id for token in stopped] == ids[: ids.index(ids[5]) + 1]

    def test_the_models_own_sampling_defaults_are_ignored(self, rig):
        firsts = Counter(tokens[0].id for tokens in rig.sample(*(Request(PROMPT, 1, 1.0, (i,)) for i in range(24))))
        assert len(firsts) > 8  # its generation_config.json says top_k=2

    def test_temperature_zero_takes_the_likeliest_token(self, rig):
        for token in rig.sample(Request(PROMPT, 4, 0.0, (0,), top_logprobs=3))[0]:
            assert len(token.top) == 3
            assert token.id == token.top[0][0]

    def test_a_short_sample_does_not_wait_for_a_long_one_and_cancelling_frees_the_slot(self, rig):
        async def scenario():
            before = rig.engine.counters()["sampled_tokens"]
            long = asyncio.create_task(rig.collect(Request(PROMPT, 400, 1.0, (0,))))
            await rig.collect(Request(PROMPT, 2, 1.0, (1,)))
            assert not long.done()
            long.cancel()
            async with asyncio.timeout(20):
                while rig.engine.counters()["requests"]:
                    await asyncio.sleep(0.01)
            assert rig.engine.counters()["sampled_tokens"] - before < 300

        rig.run(scenario())

    def test_an_update_reaches_every_weight_and_no_old_prefix_survives_it(self, rig):
        request = Request(PROMPT * 8, 6, 1.0, (3,), has_next_turn=True)
        rig.sample(request)
        old = rig.model
        rig.change_weights()
        rig.run(rig.send(rig.weights()))
        (tokens,) = rig.sample(request)
        assert {token.version for token in tokens} == {rig.version}
        assert rig.gap(request, tokens).max() < rig.tolerance
        assert rig.gap(request, tokens, old).max() > 0.02

    def test_a_request_in_flight_records_the_version_of_each_token(self, rig):
        request, old = Request(PROMPT * 4, 200, 1.0, (4,)), rig.model
        rig.change_weights()
        weights = rig.weights()

        tokens = rig.run(rig.collect_across_update(request, weights))
        new = torch.tensor([token.version == rig.version for token in tokens])
        assert len(tokens) == 200
        assert new.any() and not new.all()
        assert rig.gap(request, tokens)[new].max() < rig.tolerance
        assert rig.gap(request, tokens, old)[~new].max() < rig.tolerance

    def test_a_kept_cache_serves_only_the_request_that_was_in_flight(self, rig, monkeypatch):
        monkeypatch.setattr(rig.engine, "_keeps_cache", True)
        request, old = Request(PROMPT * 4, 200, 1.0, (4,), has_next_turn=True), rig.model
        later = replace(request, max_tokens=4)
        rig.change_weights()
        weights = rig.weights()

        async def scenario():
            await rig.connect()
            stream = rig.engine.generate(request)
            first = await anext(stream)
            await rig.send(weights)
            beside = await rig.collect(later)
            return [first] + [token async for token in stream], beside, await rig.collect(later)

        tokens, beside, after = rig.run(scenario())
        monkeypatch.undo()
        rig.run(rig.send(weights))  # so that the next test finds no old prefix
        for new in (beside, after):
            assert {token.version for token in new} == {rig.version}
            assert rig.gap(later, new).max() < rig.tolerance
        assert [token.version for token in tokens] == [rig.version - 1] * 200

        # The new weights went on from the old weights' keys and values.
        before = int((rig.gap(request, tokens, old) > rig.tolerance).int().argmax())
        assert before > 0
        *read, last = request.prompt + [token.id for token in tokens[:before]]
        with torch.no_grad():
            cache = old(torch.tensor([read]), use_cache=True).past_key_values
            logprobs = rig.model(torch.tensor([[last]]), past_key_values=cache).logits[0, 0].log_softmax(-1)
        assert logprobs[tokens[before].id].item() == pytest.approx(tokens[before].logprob, abs=rig.tolerance)

    def test_a_sleeping_engine_wakes_with_the_next_update(self, rig):
        rig.run(rig.engine.sleep())
        rig.change_weights()
        rig.run(rig.send(rig.weights()))
        request = Request(PROMPT, 3, 1.0, (0,))
        assert rig.gap(request, rig.sample(request)[0]).max() < rig.tolerance

    @pytest.mark.parametrize("fault", ["unknown", "missing layer", "missing part"])
    def test_an_unknown_or_missing_tensor_is_an_error(self, rig, fault):
        weights = rig.weights()
        if fault == "unknown":
            weights.append((["model.nonsense.weight"], torch.zeros(3, device=rig.device)))
        else:
            parts = ("k_proj.weight", "c_attn.bias", "query_key_value.bias")
            weights.pop(
                next(i for i, (names, _) in enumerate(weights) if names[0].endswith(parts))
                if fault == "missing part"
                else 0
            )
        with pytest.raises(WeightUpdateError):
            rig.run(rig.send(weights))
        rig.run(rig.send(rig.weights()))
