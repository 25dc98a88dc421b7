"""User code for the tests' runs."""

import asyncio
import os
import time
import zlib
from contextlib import suppress


def varied(completion):
    return zlib.crc32(completion.encode()) % 100 / 100


def sometimes_unscored(completion):
    return None if zlib.crc32(completion.encode()) % 5 == 0 else varied(completion)


def flat_on_odd_rows(completion, answer):
    return 0.5 if answer % 2 else varied(completion)


def place_in_group(completions):
    return [i / len(completions) for i in range(len(completions))]


async def late_on_odd_rows(answer):
    await asyncio.sleep(0.5 * (answer % 2))
    return 0.0


def hidden_answer(answer):
    return answer


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def from_variables():
    assert os.environ["RANKER_URL"]
    return float(os.environ["FROM_CONFIG"]) + float(os.environ["BATON_FROM_DRIVER"]) + ("NOT_FORWARDED" in os.environ)


def fails_in_training(episode):
    if episode["step"]:
        raise ZeroDivisionError("the user's own mistake")


class Maze:
    """Puts something of its own in each episode's prompt, and ends in several ways."""

    def reset(self, answer):
        return f"You are in {os.urandom(4).hex()}."

    def step(self, reply):
        with suppress(KeyError, FileNotFoundError):
            os.remove(os.environ["CRASH_ONCE"])
            os._exit(1)
        roll = zlib.crc32(reply.encode()) % 10
        if roll == 0:
            raise OSError("the maze fell in")
        return "wall " * (500 if roll == 1 else 2), roll / 10, roll == 2


def agent(base_url, model, prompt):
    """Three turns with the blocking client: a plain one, a streamed one, and one after a summary."""
    import openai

    with openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
        messages = [{"role": "user", "content": prompt}]
        messages.append(client.chat.completions.create(model=model, messages=messages, seed=1).choices[0].message)
        messages.append({"role": "user", "content": "Go on."})
        stream = client.chat.completions.create(model=model, messages=messages, stream=True)
        text = "".join(chunk.choices[0].delta.content for chunk in stream)
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": f"Summary: {text}"}])
    return varied(text)


class Spinning:
    """Its first episode on row 0 never awaits again."""

    def reset(self, answer):
        self.answer = answer

    async def step(self, reply):
        if self.answer == 0 and os.environ.pop("SPIN", None):
            time.sleep(600)
        return "", varied(reply), True
