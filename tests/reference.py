"""GRPO written again from its definition: plain transformers, float64, one unpadded sequence at a time.

Nothing here imports Baton. Episodes are dicts, as in a run's episodes/ files.
"""

import base64
import json
import statistics
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers


def load(folder, kind=transformers.AutoModelForCausalLM, dtype=torch.float64):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
    model = kind.from_pretrained(folder, dtype=dtype, **plain).eval()
    return model.double() if dtype == torch.float64 else model  # transformers holds some routers in float32


def load_published(folder, dtype=torch.float64):
    """As the class that the folder's config names, so with any vision tower."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return load(folder, getattr(transformers, name), dtype)


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def kept_sets(sequence):
    """For each token, the ids that the sampler drew it from. None, or an empty set, is the whole vocabulary."""
    if "kept_ids" not in sequence:
        return None
    ids = np.frombuffer(zlib.decompress(base64.b64decode(sequence["kept_ids"])), "<i4").cumsum()
    return [part.tolist() for part in np.split(ids, np.cumsum(sequence["kept_sizes"])[:-1])]


def kept_sizes(episodes):
    """The size of each trained token's set."""
    sequences = [sequence for episode in episodes for sequence in episode["sequences"]]
    return [size for each in sequences for size, mask in zip(each["kept_sizes"], each["loss_mask"]) if mask]


def distributions(model, ids, temperature=1.0, kept=None):
    """Row i has the log-probs for token i + 1."""
    logits = model(torch.tensor(ids)[None], use_cache=False).logits[0, :-1].double() / temperature
    if kept:
        vocabulary = torch.arange(logits.shape[1])
        allowed = [torch.isin(vocabulary, torch.tensor(own)) if own else vocabulary >= 0 for own in kept[1:]]
        logits = logits.masked_fill(~torch.stack(allowed), -torch.inf)
    return logits.log_softmax(-1)


def logprobs(model, ids, temperature=1.0, kept=None):
    """Entry i scores token i + 1."""
    return distributions(model, ids, temperature, kept).gather(1, torch.tensor(ids)[1:, None])[:, 0]


def warped(logits, top_p=1.0, top_k=None):
    """Log-probs after transformers' own top-k and top-p."""
    logits = transformers.TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    logits = transformers.TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits
    return logits.log_softmax(-1)


def advantages(episodes):
    found = []
    for episode in episodes:
        group = [e["reward"] for e in episodes if e["group"] == episode["group"] and e["reward"] is not None]
        if episode["reward"] is None or len(set(group)) < 2:
            found.append(0.0)
        else:
            found.append((episode["reward"] - statistics.fmean(group)) / (statistics.stdev(group) + 1e-4))
    return found


def sgd_step(model, episodes, lr, temperature=1.0, clip=None, cap=2.0, kl=0.0, start=None):
    """Updates `model`. Returns the largest gap to the sampler's log-probs, and the gradient's norm."""
    model.zero_grad()
    scored = [episode for episode in episodes if episode["reward"] is not None]
    tokens = sum(sum(sequence["loss_mask"]) for episode in scored for sequence in episode["sequences"])
    gap = 0.0
    for episode, advantage in zip(episodes, advantages(episodes)):
        for sequence in episode["sequences"]:
            mask = torch.tensor(sequence["loss_mask"][1:], dtype=torch.bool)
            kept = kept_sets(sequence)
            now = logprobs(model, sequence["token_ids"], temperature, kept)[mask]
            behind = now.detach() - torch.tensor(sequence["logprobs"][1:], dtype=torch.float64)[mask]
            gap = max(gap, behind.abs().max().item())
            if episode["reward"] is not None:
                loss = -advantage * behind.exp().clamp(max=cap) * now
                if kl:
                    difference = logprobs(start, sequence["token_ids"], temperature, kept)[mask].detach() - now
                    loss = loss + kl * (difference.exp() - difference - 1)
                (loss.sum() / tokens).backward()
    parameters = [parameter for parameter in model.parameters() if parameter.grad is not None]
    norm = sum(parameter.grad.square().sum() for parameter in parameters).sqrt().item()
    with torch.no_grad():
        for parameter in parameters:
            parameter -= lr * parameter.grad * (min(1, clip / norm) if clip else 1)
    return gap, norm


def largest_difference(a, b):
    """Between two mappings from names to tensors."""
    assert a.keys() == b.keys()
    return max((a[name].double().cpu() - b[name].double().cpu()).abs().max().item() for name in a)


def check_steps(folder, model, lr, temperature=1.0, tolerance=1e-4, on_policy=True):
    """Recomputes every step of an SGD run with no clipping, from its episode files alone. Updates `model`."""
    metrics = records(Path(folder, "metrics.jsonl"))
    assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1))
    for line in metrics:
        episodes = records(Path(folder, f"episodes/{line['step']:06d}.jsonl"))
        places = [(episode["group"], episode["index"]) for episode in episodes]
        assert places == sorted(set(places))
        for episode, advantage in zip(episodes, advantages(episodes)):
            assert abs(episode["advantage"] - advantage) < 1e-9
        gap, norm = sgd_step(model, episodes, lr, temperature)
        assert gap < tolerance or not on_policy
        assert line["logprob_error/max"] < tolerance
        assert abs(line["grad_norm"] - norm) < 1e-3 * norm


def check_run(folder, start, lr, temperature=1.0, tolerance=1e-4, on_policy=True):
    """`check_steps` from the model in the folder `start`, and the export must be where they end."""
    model = load_published(start)
    check_steps(folder, model, lr, temperature, tolerance, on_policy)
    trained = load_published(Path(folder, "model")).state_dict()
    assert largest_difference(trained, load_published(start).state_dict()) > 1e-3
    assert largest_difference(trained, model.state_dict()) < tolerance / 10
