"""An agent written against the plain `openai` client. Nothing in it knows that it is being trained."""

import re

from openai import AsyncOpenAI


async def solve(base_url: str, model: str, row: dict[str, int]) -> float:
    """Asks for a sum, and then for the bare number."""
    messages = []
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        for question in (f"What is {row['a']} + {row['b']}?", "Say just the number."):
            messages.append({"role": "user", "content": question})
            reply = (await client.chat.completions.create(model=model, messages=messages)).choices[0].message
            messages.append({"role": "assistant", "content": reply.content})
    return float(re.findall(r"\d+", reply.content or "") == [str(row["answer"])])
