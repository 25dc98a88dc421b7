"""Whether speculative decoding would pay on CPUs: python benchmarks/speculation.py [--gsm8k FILE]

A draft is the token that followed the reply's last tokens earlier: in the prompt, in the reply, or in a sibling that
has come as far. Exact speculation accepts it as often as it is the sampled token, so replaying samples gives its rate.
It pays if that rate is above the cost of a draft's row, as a share of the cost of a sample's own row.
"""

import argparse
import asyncio
import time
from collections import defaultdict

import torch
import transformers
from workloads import MODELS, SIZES, rows_of

from baton.actors.rollout.engines.interface import Request
from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.config.schema import ModelConfig

MATCHES = (1, 2, 4, 8)  # how many of the last tokens must be the same

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gsm8k", default="openai/gsm8k", help="the hub data set, or a JSONL file of its rows")
gsm8k = parser.parse_args().gsm8k
tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["cpu"])
engine = TorchEngine(ModelConfig(name=MODELS["cpu"], dtype="float32"), torch.device("cpu"))


async def sample(prompts: list[list[int]], size: int, tokens: int) -> tuple[list[list[list[int]]], float]:
    """Each prompt's replies, and the median time between two tokens."""
    gaps = []

    async def reply(prompt: list[int], index: int) -> list[int]:
        ids, before = [], time.perf_counter()
        async for token in engine.generate(Request(prompt, tokens, 1.0, (index,), frozenset([tokenizer.eos_token_id]))):
            ids.append(token.id)
            gaps.append(time.perf_counter() - before)
            before = time.perf_counter()
        return ids

    groups = await asyncio.gather(*(asyncio.gather(*(reply(prompt, i) for i in range(size))) for prompt in prompts))
    return groups, sorted(gaps)[len(gaps) // 2]


def drafts(prompt: list[int], replies: list[list[int]], match: int) -> list[bool]:
    """For each draft, whether it was the sampled token."""
    followers = {tuple(prompt[i - match : i]): prompt[i] for i in range(match, len(prompt))}
    outcomes = []
    for place in range(max(map(len, replies))):
        steps = [(tuple((prompt + reply[:place])[-match:]), reply[place]) for reply in replies if place < len(reply)]
        outcomes += [followers[last] == token for last, token in steps if last in followers]
        followers.update(steps)
    return outcomes


async def main() -> None:
    for workload in ("short", "gsm8k", "4-shot"):
        count, size, tokens = SIZES["cpu"][workload]
        chats = [row["prompt"] for row in rows_of(workload, gsm8k)[:count]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        groups, plain = await sample(prompts, size, tokens)
        _, doubled = await sample(prompts, 2 * size, tokens)
        print(f"{workload}: a draft's row costs {doubled / plain - 1:.0%} of a sample's")
        sampled = sum(len(reply) for group in groups for reply in group)
        outcomes = defaultdict(list)
        for prompt, replies in zip(prompts, groups):
            for match in MATCHES:
                outcomes[match] += drafts(prompt, replies, match)
        for match, found in outcomes.items():
            print(
                f"  matching {match}: {len(found) / sampled:.0%} drafted, {sum(found) / (len(found) or 1):.0%} accepted"
            )


asyncio.run(main())
