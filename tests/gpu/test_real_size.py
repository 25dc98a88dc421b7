"""Sampling, training and syncing in turn, step after step. Each recorded property is a figure of `make test-gpu`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
from sides import TIMEOUT, EngineSide, Process, TrainerSide

from baton.actors.rollout.engines.interface import Request


def result(future):
    return future.result(TIMEOUT)[0]


def seconds(future):
    return future.result(TIMEOUT)[1]


def requests_of(workload, step):
    """Prompts of many lengths, after a system prompt that they share."""
    rng = np.random.default_rng(step)
    stops = frozenset(transformers.GenerationConfig.from_pretrained(workload.folder).eos_token_id)
    prompts = [
        [*range(10, 34), *rng.integers(10, 140, rng.integers(30, 140)).tolist()] for _ in range(workload.prompts)
    ]
    return [
        Request(prompt, workload.new_tokens, 1.0, (step, group, index), stops)
        for group, prompt in enumerate(prompts)
        for index in range(workload.generations)
    ]


def episodes_of(requests, replies):
    episodes = []
    for request, tokens in zip(requests, replies):
        given = [0] * len(request.prompt)
        sequence = {
            "token_ids": request.prompt + [token.id for token in tokens],
            "loss_mask": given + [1] * len(tokens),
            "logprobs": given + [token.logprob for token in tokens],
            "versions": given + [token.version for token in tokens],
        }
        _, group, index = request.seed
        episodes.append({"group": group, "index": index, "reward": float(index % 2), "sequences": [sequence]})
    return episodes


def start_both(engine, trainer, record):
    starts = {"engine": engine.start(), "trainer": trainer.start()}
    warm_up = trainer.warm_up()
    for side, start in starts.items():
        record(f"start of the {side}", f"{seconds(start):.1f} s, after its imports. It uses {result(start)}.")
    record("warm-up", f"{seconds(warm_up):.1f} s; compiles: {result(trainer.compiles())}")
    for joining in (engine.connect(result(trainer.listen())), trainer.connect()):
        result(joining)
    return result(starts["engine"])


def take_step(workload, engine, trainer, step, record):
    requests = requests_of(workload, step)
    sampling = engine.sample(requests)
    replies = result(sampling)
    assert {token.version for tokens in replies for token in tokens} == {step - 1}
    result(engine.sleep())
    episodes = episodes_of(requests, replies)
    training = trainer.train(episodes, step)
    metrics = result(training)
    leaving = seconds(trainer.leave_device())
    sending, loading = trainer.send_weights(step), engine.load_weights()
    receipt, broken = result(sending)
    sampled = sum(map(len, replies))
    record(
        f"step {step}",
        f"sampling {seconds(sampling):.2f} s ({sampled / seconds(sampling):,.0f} tokens/s), "
        f"training {seconds(training):.2f} s ({metrics['tokens/packed'] / seconds(training):,.0f} tokens/s), "
        f"move to the host {leaving:.2f} s, sync {seconds(sending):.2f} s, "
        f"log-prob gap {metrics['logprob_error/mean']:.1e} (at most {metrics['logprob_error/max']:.1e})",
    )
    assert (result(loading), broken) == ([receipt], [])
    assert metrics["logprob_error/mean"] < workload.gap
    assert metrics["grad_norm"] > 0
    assert not metrics["update/skipped"]
    return episodes, receipt.checksum


def gpu_problems(workload, engine, trainer, description, record):
    """They are returned and not raised, so that the other figures are still taken."""
    result(engine.sample(requests_of(workload, 0)))
    captures, failure = result(engine.graphs()) if "by CUDA graph" in description else (0, description)
    record("CUDA graphs", f"{captures} captures")
    held, peak = result(engine.memory())
    record("peak memory", f"trainer {result(trainer.memory())[1]:.1f} GiB, engine {peak:.1f} GiB")
    result(engine.sleep())
    asleep = result(engine.memory())[0]
    record("engine's memory", f"{held:.1f} GiB awake, {asleep:.1f} GiB in the trainer's turn")
    weights = sum(path.stat().st_size for path in Path(workload.folder).glob("*.safetensors")) / 2**30
    return [failure, None if asleep < weights + 1 else f"the engine keeps {asleep:.1f} GiB in the trainer's turn"]


def record_profiles(workload, engine, trainer, episodes, record):
    short = [replace(request, max_tokens=workload.new_tokens // 4) for request in requests_of(workload, 0)]
    launched = seconds(engine.sample_without_graphs(short))
    result(engine.sleep())
    record(
        f"sampling {short[0].max_tokens} tokens",
        f"{seconds(engine.sample(short)):.2f} s; {launched:.2f} s without graphs",
    )
    kernels = {"sampling": result(engine.profile(short))}
    result(engine.sleep())
    kernels["training"] = result(trainer.profile(episodes, workload.steps + 1))
    for phase, lines in kernels.items():
        record(f"top kernels of {phase}", "\n".join(lines))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"rank": 16}], ids=["all weights", "LoRA"])
def test_the_sides_agree_step_after_step_and_nothing_compiles_after_the_start(workload, lora, record_property):
    with Process(EngineSide(workload, lora)) as engine, Process(TrainerSide(workload, lora)) as trainer:
        description = start_both(engine, trainer, record_property)
        compiles = result(trainer.compiles())
        count = 2 if lora else workload.steps
        steps = [take_step(workload, engine, trainer, step, record_property) for step in range(1, count + 1)]
        batches, checksums = zip(*steps)
        late_compiles = result(trainer.compiles()) - compiles
        on_gpu = workload.device == "cuda"
        problems = gpu_problems(workload, engine, trainer, description, record_property) if on_gpu else []
        if not lora:
            record_profiles(workload, engine, trainer, batches[-1], record_property)
        gap = result(trainer.gap_to_transformers([episode["sequences"][0] for episode in batches[0][:4]]))
    record_property("gap to plain transformers in float32", f"{gap:.1e}")
    assert gap < workload.gap
    assert len(set(checksums)) == count
    assert late_compiles == 0
    assert not any(problems), problems
