"""Each preset written again from its paper: plain transformers, float64, one episode at a time, and plain loops.

Nothing here imports Baton. Episodes are dicts, as in a run's episodes/ files.
"""

import copy
import statistics

import numpy as np
import reference
import torch

KL = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": lambda log_ratio: (-log_ratio).exp() - 1 + log_ratio,
}


def sampled(sequence, by_position):
    return by_position[torch.tensor(sequence["loss_mask"][1:], dtype=torch.bool)]


def logprobs(model, episode, temperature=1.0):
    return [sampled(s, reference.logprobs(model, s["token_ids"], temperature)) for s in episode["sequences"]]


def trained_logprobs(model, episode, temperature=1.0):
    return torch.cat(logprobs(model, episode, temperature))


def entropies(model, episode):
    logits = [sampled(s, model(torch.tensor([s["token_ids"]])).logits[0, :-1]) for s in episode["sequences"]]
    return torch.distributions.Categorical(logits=torch.cat(logits)).entropy()


class Values(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.body = copy.deepcopy(model.base_model)
        self.head = torch.nn.Linear(model.config.hidden_size, 1, dtype=torch.float64)
        self.head.weight.data[:], self.head.bias.data[:] = 0, 0

    def forward(self, episode):
        states = [sampled(s, self.body(torch.tensor([s["token_ids"]]))[0][0, :-1]) for s in episode["sequences"]]
        return self.head(torch.cat(states))[:, 0]


def descend(model, loss, lr, clip=None):
    model.zero_grad()
    loss.backward()
    parameters = [parameter for parameter in model.parameters() if parameter.grad is not None]
    norm = sum(parameter.grad.square().sum() for parameter in parameters).sqrt().item()
    for parameter in parameters:
        parameter.data -= lr * parameter.grad * (clip / norm if clip and norm > clip else 1)
    return norm


class Paper:
    """Trains `model` by SGD. `seen` notes which side of its clip range a ratio fell on, with its advantage's sign."""

    def __init__(self, name, model, lr, limit, minibatches=1, epochs=1, kl_coef=0.0, gamma=1.0, **more):
        self.name, self.model, self.lr, self.limit, self.more = name, model, lr, limit, more
        self.minibatches, self.epochs, self.beta, self.gamma = minibatches, epochs, kl_coef, gamma
        in_reward = name in ("rloo", "reinforce_pp", "ppo")
        self.kl_in = more.get("kl_in", "reward" if in_reward else "loss")
        self.kl = KL[more.get("kl_estimator", "k1" if in_reward else "k3")]
        low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4), "cispo": (1, 4)}.get(name, (0.2, 0.2))
        self.low, self.high = 1 - more.get("clip_low", low), 1 + more.get("clip_high", high)
        self.start, self.values, self.seen = copy.deepcopy(model), Values(model) if name == "ppo" else None, set()

    def step(self, episodes):
        """Returns the mean loss and gradient norm of its updates."""
        batch = [dict(e) for e in episodes if e["reward"] is not None and not e.get("dropped")]
        with torch.no_grad():
            for e in batch:
                e["old"], e["start"] = logprobs(self.model, e), torch.cat(logprobs(self.start, e))
                e["kl"], e["length"] = self.kl(torch.cat(e["old"]) - e["start"]), len(e["start"])
                e["cost"] = self.beta * e["kl"] * (self.kl_in == "reward")
                e["values"] = self.values(e) if self.values else None
                sampler = [sampled(s, torch.tensor(s["logprobs"][1:], dtype=torch.float64)) for s in e["sequences"]]
                e["correction"] = (torch.cat(e["old"]) - torch.cat(sampler)).exp().clamp(max=2)
        (self.token_advantages if self.name in ("reinforce_pp", "ppo") else self.group_advantages)(batch)
        found = []
        for places in np.array_split(range(len(batch)), self.minibatches) * self.epochs:
            part = [batch[place] for place in places]
            loss = self.loss(part)
            found.append((loss.item(), descend(self.model, loss, self.lr, self.more.get("clip"))))
            if self.values:
                descend(self.values, self.value_loss(part), self.more["value_lr"], self.more.get("clip"))
        if target := self.more.get("kl_target"):
            error = (torch.cat([e["kl"] for e in batch]).mean().item() - target) / target
            self.beta *= 1 + 0.1 * max(-0.2, min(error, 0.2))
        return np.mean(found, axis=0)

    def group_advantages(self, batch):
        for e in batch:
            e["reward"] -= e["cost"].sum().item()
            if self.name == "dapo" and e["length"] > 0.8 * self.limit:
                e["reward"] += max((0.8 * self.limit - e["length"]) / (0.2 * self.limit), -1)
        for e in batch:
            group = [other["reward"] for other in batch if other["group"] == e["group"]]
            others = [other["reward"] for other in batch if other["group"] == e["group"] and other is not e]
            if not others:
                advantage = 0.0
            elif self.name == "rloo":
                advantage = e["reward"] - statistics.fmean(others)
            elif self.name == "dr_grpo":
                advantage = e["reward"] - statistics.fmean(group)
            else:
                advantage = (e["reward"] - statistics.fmean(group)) / (statistics.stdev(group) + 1e-4)
            e["advantages"] = torch.full((e["length"],), advantage, dtype=torch.float64)

    def token_advantages(self, batch):
        for e in batch:
            terms, factor, count = (-e["cost"]).tolist(), self.gamma, e["length"]
            terms[-1] += e["reward"]
            if self.values:
                values, factor = [*e["values"].tolist(), 0.0], self.gamma * 0.95
                terms = [terms[t] + self.gamma * values[t + 1] - values[t] for t in range(count)]
            sums = [sum(factor ** (later - t) * terms[later] for later in range(t, count)) for t in range(count)]
            e["raw"] = torch.tensor(sums, dtype=torch.float64)
        everything = torch.cat([e["raw"] for e in batch])
        for e in batch:
            e["advantages"] = (e["raw"] - everything.mean()) / (everything.var() + 1e-8).sqrt()

    def loss(self, part):
        total = 0
        for e in part:
            now = logprobs(self.model, e)
            gains = self.gains(e, now) * e["correction"] + self.more.get("entropy_coef", 0) * entropies(self.model, e)
            if self.kl_in == "loss":
                gains = gains - self.beta * self.kl(torch.cat(now) - e["start"])
            divisor = {"dr_grpo": len(part) * self.limit, "gspo": len(part) * e["length"], "rloo": len(part)}
            total -= gains.sum() / divisor.get(self.name, sum(other["length"] for other in part))
        return total

    def gains(self, e, now):
        """The objective, token by token."""
        gaps, advantages = [a - b for a, b in zip(now, e["old"])], e["advantages"]
        if self.name == "gspo":
            ratios = torch.cat([gap.mean().exp().expand(len(gap)) for gap in gaps])
        elif self.name == "rloo":
            ratios = torch.cat([gap.sum().exp().expand(len(gap)) for gap in gaps])
        else:
            ratios = torch.cat(gaps).exp()
        for ratio, advantage in zip(ratios.tolist(), advantages.tolist()):
            if advantage and not self.low <= ratio <= self.high:
                self.seen.add((ratio > 1, advantage > 0))
        held = ratios.clamp(self.low, self.high)
        if self.name == "cispo":
            return held.detach() * advantages * torch.cat(now)
        gains = torch.minimum(ratios * advantages, held * advantages)
        return gains / torch.tensor([len(gap) for gap in gaps for _ in gap]) if self.name == "rloo" else gains

    def value_loss(self, part):
        errors = []
        for e in part:
            now, target = self.values(e), e["raw"] + e["values"]
            near = e["values"] + (now - e["values"]).clamp(-0.2, 0.2)
            errors.append(torch.maximum((now - target) ** 2, (near - target) ** 2))
        return torch.cat(errors).mean() / 2
