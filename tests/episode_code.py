"""Agents and environments that misbehave on a row's orders. This file is quick to import, as a worker must."""

import asyncio
import ctypes
import json
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

LOCK = threading.Lock()  # which cannot be pickled
PLAYED = []
HELD = []


def misbehave(fault, folder):
    """First it starts a child, and writes down both processes."""
    if fault is None:
        return
    child = subprocess.Popen(["sleep", "600"])
    with open(f"{folder}/pids", "a") as pids:
        print(os.getpid(), child.pid, file=pids)
    if fault == "gil":
        re.match("(a+)+$", "a" * 99 + "b")
    elif fault == "segfault":
        ctypes.string_at(0)
    elif fault == "exit":
        os._exit(3)
    elif fault == "freeze":
        ctypes.PyDLL(None).sleep(3)  # which holds the GIL
    elif fault == "hang":
        time.sleep(600)
    while fault == "loop":
        pass
    while fault == "leak" and len(HELD) < 200:
        HELD.append(b"x" * 2**23)
        time.sleep(0.01)


def meet(fault, folder):
    """The culprit waits until another episode is inside a call, and that one waits until the harm is being done."""
    Path(folder, "culprit" if fault else "bystander").touch()
    while not Path(folder, "bystander" if fault else "pids").exists():
        time.sleep(0.01)
    time.sleep(0.05)


class Faulty:
    def reset(self, fault, folder):
        self.orders = fault, folder

    def step(self, reply):
        meet(*self.orders)
        misbehave(*self.orders)
        return "", 1.0, True


class FaultyAsync(Faulty):
    async def step(self, reply):
        await asyncio.to_thread(meet, *self.orders)
        misbehave(*self.orders)
        return "", 1.0, True


class FaultyMethods:
    def reset(self, fault, folder, **_):
        self._orders = fault, folder

    def move(self):
        meet(*self._orders)
        misbehave(*self._orders)
        return "Moved."

    def get_reward(self):
        return 1.0


def ask(base_url, model, messages):
    body = json.dumps({"model": model, "messages": messages}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return {"role": "assistant", "content": json.load(response)["choices"][0]["message"]["content"]}


def faulty_agent(base_url, model, messages, fault, folder):
    ask(base_url, model, messages)
    meet(fault, folder)
    misbehave(fault, folder)
    return 1.0


def agent(base_url, model, messages, number):
    messages += [ask(base_url, model, messages), {"role": "user", "content": f"Add {number}."}]
    return len(ask(base_url, model, messages)["content"]) / number


async def async_agent(base_url, model, messages, number):
    return await asyncio.to_thread(agent, base_url, model, messages, number)


class Unpicklable(Exception):
    def __init__(self, number):
        super().__init__(f"No {number}.")
        self.lock = threading.Lock()


class Ledger:
    """Its database works only on the thread that made it."""

    def reset(self, number):
        self.database, self.number = sqlite3.connect(":memory:"), number
        return [{"type": "text", "text": f"Start at {number}."}]

    def step(self, reply):
        if self.number == 2:
            raise Unpicklable(self.number)
        if self.number == 3:
            sys.exit(1)
        (total,) = self.database.execute("select ? + ?", (self.number, len(reply))).fetchone()
        return total, total / 10, False


class Methods:
    def reset(self, number, **_):
        self._number = number

    async def move(self):
        return {"at": 1 / (self._number - 2), "since": Path("start")}

    def get_reward(self):
        return self._number


class Static:
    def reset(self, **_):
        PLAYED.append("reset")

    @staticmethod
    def peek():
        return PLAYED

    @staticmethod
    def wait():
        time.sleep(600)

    def get_reward(self):
        return 1


class Counting:
    def step(self, reply):
        with LOCK:
            PLAYED.append(reply)
            return "", len(PLAYED), True


def count():
    """Tells how many episodes have been played."""
    return len(PLAYED)


class SlowLeak:
    def step(self, reply):
        HELD.append(b"x" * 2**25)
        time.sleep(0.15)
        return "", os.getpid(), True
