"""Decoding by graph. On CPUs, recorded_ops.py stands in for the capture and the replay, and the rest is the same."""

import gc
import weakref
from unittest.mock import MagicMock

import numpy as np
import pytest
import recorded_ops
import reference
import tiny
import torch

from baton.actors.rollout.engines.adapters import attach_adapters
from baton.actors.rollout.engines.decoding import cache, graph
from baton.actors.rollout.engines.decoding.cached_pass import CachedPass
from baton.actors.rollout.engines.decoding.choosing import choose_decoder
from baton.actors.rollout.engines.decoding.graph_proof import use_graph
from baton.actors.rollout.engines.decoding.tails import Shape, Tail, Tails, encode, least_shape
from baton.models.attention.packed import Layer
from baton.models.loading import load_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def open_decoder(folder, device="cpu", capture=recorded_ops.capture, **options):
    model = load_model(tiny.config(folder).model, torch.float32).to(device).requires_grad_(False)
    decoder = choose_decoder(model, 1 << 30, **options)
    if device == "cpu" and capture:
        use_graph(decoder, capture, CPU)
    return model, decoder


def script(count=7, longest=36, spread=12):
    """For each sample: the pass at which it arrives, its prompt and its reply."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(5, 300, length).tolist() for length in (3, 20, 11, 45)]
    replies = [rng.integers(5, 300, length).tolist() for length in [longest, *rng.integers(2, longest, count - 1)]]
    return [(int(rng.integers(spread)), prompts[i % 4], reply) for i, reply in enumerate(replies)]


def play(decoder, samples, at_end=lambda key: None):
    """The log-probs of each sample's reply."""
    found = [[] for _ in samples]
    for number in range(max(arrival + len(reply) for arrival, _, reply in samples)):
        for key, (arrival, prompt, reply) in enumerate(samples):
            assert arrival != number or decoder.add(key, prompt, len(reply))
        is_busy = any(arrival <= number < arrival + len(reply) for arrival, _, reply in samples)
        for key, logits in zip(*decoder.step()) if is_busy else ():
            token = samples[key][2][len(found[key])]
            found[key].append(logits.log_softmax(-1)[token].item())
            decoder.append(key, token)
            if len(found[key]) == len(samples[key][2]):
                at_end(key)
                decoder.remove(key)
    return found


def largest_gap(model, samples, found):
    expected = [reference.logprobs(model, prompt + reply)[-len(reply) :] for _, prompt, reply in samples]
    return max((torch.tensor(own) - plain).abs().max() for own, plain in zip(found, expected))


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "lfm2"])
def test_replays_give_the_models_logprobs_while_samples_come_and_go(model_folder, monkeypatch, family, device):
    monkeypatch.setattr(graph, "_STEPS", Shape(4, 2, 2, 16, 16))  # so that short samples outgrow a shape
    _, decoder = open_decoder(model_folder(family), device)
    assert str(decoder).endswith(", by CUDA graph")
    samples = script()
    assert largest_gap(reference.load(model_folder(family)), samples, play(decoder, samples)) < 1e-4
    assert decoder.shortcut.failure is None
    assert decoder.shortcut.captures > 2


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "granitemoehybrid+experts"])
def test_padding_changes_no_logprob_and_no_record_of_experts(model_folder, family):
    _, decoder = open_decoder(model_folder(family), capture=None, record_experts=True)
    samples, records = script(5, 8, 4), []
    plain = play(decoder, samples, lambda key: records.append(decoder.experts(key, 0)))
    decoder.clear()
    decoder.shortcut = graph.DecodeGraph(lambda one_pass: one_pass, CPU)
    padded = play(decoder, samples, lambda key: np.testing.assert_equal(decoder.experts(key, 0), records.pop(0)))
    np.testing.assert_allclose(np.concatenate(padded), np.concatenate(plain), atol=1e-5)


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_a_replay_sees_weights_written_in_place_and_clearing_frees_the_cache_and_the_graph(model_folder, device):
    model, decoder = open_decoder(model_folder(), device)
    samples, plain = script(3, 8, 1), reference.load(model_folder())
    play(decoder, samples)
    for name, parameter in plain.named_parameters():
        model.get_parameter(name).copy_(parameter.mul_(1.25))
    captures, samples = decoder.shortcut.captures, [(0, [9, *prompt[1:]], reply) for _, prompt, reply in samples]
    assert largest_gap(plain, samples, play(decoder, samples)) < 1e-4
    assert decoder.shortcut.captures == captures

    held = [weakref.ref(each) for each in (decoder.shortcut._replay, decoder._tail_rows.by_token[0])]
    decoder.clear()
    assert [each() for each in held] == [None, None]


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_replay_applies_an_adapter_that_arrives_after_the_proof(model_folder, family):
    config, plain = tiny.config(model_folder(family), lora={"rank": 2}), reference.load(model_folder(family))
    model = load_model(config.model, torch.float32)
    factors = attach_adapters(model, config.lora)
    decoder = choose_decoder(model, 1 << 30)
    use_graph(decoder, recorded_ops.capture, CPU)
    for name, a in factors.items():
        if "lora_A" in name:
            b = factors[name.replace("lora_A", "lora_B")]
            plain.get_parameter(name.replace(".lora_A", "")).add_(b.normal_(0, 0.1) @ a.normal_(0, 0.1))
    samples = script(3, 8, 1)
    assert largest_gap(plain, samples, play(decoder, samples)) < 1e-4
    assert decoder.shortcut.captures


def test_long_answers_take_few_captures_and_the_cache_never_moves(model_folder, monkeypatch):
    _, decoder = open_decoder(model_folder(num_hidden_layers=1), capture=lambda one_pass: one_pass)
    sizes, step = set(), decoder.step

    def watched():
        result = step()
        sizes.add(tuple((rows.rows, rows.tokens) for rows in (decoder._prefix_rows, decoder._tail_rows)))
        return result

    monkeypatch.setattr(decoder, "step", watched)
    play(decoder, script(12, 512, 1))
    assert sizes == {((4, 64), (0, 0)), ((4, 64), (12, 512))}  # once for the prompts, and once for the answers
    assert decoder.shortcut.captures <= 6
    decoder.weights_changed()
    play(decoder, script(9, 40, 5))
    assert len(sizes) == 2


def test_the_cache_takes_no_room_to_spare_beyond_its_size(model_folder):
    _, decoder = open_decoder(model_folder(), capture=lambda one_pass: one_pass)
    decoder._cache_bytes = 1000 * decoder._token_bytes

    def held():
        return sum(rows.rows * rows.tokens for rows in (decoder._prefix_rows, decoder._tail_rows))

    assert decoder.add("endless", [5, 6], 32768)
    for _ in range(3):
        decoder.step()
        decoder.append("endless", 7)
    decoder.remove("endless")
    assert held() <= 256

    plain = reference.load(model_folder())
    for prompt, reply in [(200, 3), (3, 200), (200, 3)]:  # each side gives back what it took before
        samples = [(0, [5 + prompt] * prompt, [9] * reply)]
        assert largest_gap(plain, samples, play(decoder, samples)) < 1e-4
        assert held() <= 1250


def stale(one_pass):
    output = one_pass()
    return lambda: output


def refused(one_pass):
    raise torch.OutOfMemoryError("no room for the graph")


@pytest.mark.parametrize(
    ("capture", "hook", "reason"),
    [
        (stale, None, "log-probs are off by"),
        (refused, None, "no room for the graph"),
        (recorded_ops.capture, lambda rows: rows * (1 + 0 * rows.max().item()), "waits for the device"),
        (recorded_ops.capture, lambda rows: rows + 0 * rows.nonzero().sum(), "depends on values"),
        (recorded_ops.capture, lambda rows: rows * torch.tensor([1.0]), "copies from the host"),
    ],
)
def test_a_pass_that_cannot_be_replayed_is_launched_and_the_decoder_says_why(model_folder, capture, hook, reason):
    model, decoder = open_decoder(model_folder(), capture=None)
    if hook:
        model.get_input_embeddings().register_forward_hook(lambda _, __, rows: hook(rows))
    use_graph(decoder, capture, CPU)
    assert "without CUDA graphs because" in str(decoder)
    assert reason in str(decoder)
    assert decoder.shortcut is None
    samples = script(3, 6, 2)
    assert largest_gap(reference.load(model_folder()), samples, play(decoder, samples)) < 1e-4


def test_a_capture_that_fails_in_a_run_costs_no_sample(model_folder, caplog):
    _, decoder = open_decoder(model_folder("lfm2"), capture=None)
    decoder.shortcut, samples = graph.DecodeGraph(refused, CPU), script(3, 8, 2)
    assert largest_gap(reference.load(model_folder("lfm2")), samples, play(decoder, samples)) < 1e-4
    assert caplog.text.count("no room for the graph") == 1


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    for name in ("Stream", "CUDAGraph", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    replay = graph.CudaCapture(CPU)(gc.isenabled)
    assert (replay(), gc.isenabled()) == (False, True)


@tiny.needs_gpu
def test_on_a_gpu_a_pass_that_waits_for_it_is_never_captured(model_folder):
    model, decoder = open_decoder(model_folder(), "cuda")
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows * (1 + 0 * rows.max().item()))
    use_graph(decoder, lambda one_pass: pytest.fail("it was captured"), model.device)
    assert "synchroniz" in str(decoder)


@pytest.mark.parametrize("device", tiny.DEVICES)
def test_bfloat16_decoding_keeps_its_scores_in_float32(device):
    """The scores are about 360 and differ by about 1. bfloat16 would round them to multiples of 2."""
    torch.manual_seed(0)
    query, keys = ((8 + 0.1 * torch.randn(heads, n, 32)).bfloat16().to(device) for heads, n in [(2, 1), (1, 24)])
    values = torch.randn_like(keys)
    prefix_rows, tail_rows = (cache.CacheRows(cache.Cached([keys[:, :1], values[:, :1]], [])) for _ in range(2))
    for rows, span in [(prefix_rows, slice(16)), (tail_rows, slice(16, 23))]:
        rows.resize(1, 16)
        rows.write(0, cache.Cached([keys[:, span], values[:, span]], []))
    tails = [Tail(token=0, prefix_row=0, prefix_length=16, cached=7)]
    decoding = Tails(encode(tails, least_shape(tails)).to(device), least_shape(tails))
    attend = CachedPass(prefix_rows, tail_rows, decoding, []).attend
    found = attend(query, keys[:, 23:], values[:, 23:], Layer(32**-0.5, None, None))
    expected = (query.double() @ keys.double().mT * 32**-0.5).softmax(-1) @ values.double()
    assert (found.transpose(0, 1) - expected).abs().max() < 0.01
