"""The examples in the README and in every page of the manual.

A Python block is executed, and is saved as a file if it starts with `# name.py`. A YAML block is laid over a minimal
config and loaded; the code that it names is found, and its rewards and environment are tried on a made-up row.
"""

import asyncio
import inspect
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT
from scripted import parts, runner_for

from baton import user_code
from baton.actors.rollout.episodes.task import Task
from baton.config.code import map_code
from baton.config.load import config_keys, load_config
from baton.config.tree import merge, parse_yaml
from baton.rewards.calling import load_rewards
from baton.types import Episode, GroupRequest, TokenSequence, Transcript

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BASE = {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}, "rewards": ["gsm8k"]}
ROW = {
    "prompt": [{"role": "user", "content": "What is 3 + 4?"}],
    **dict.fromkeys(("answer", "verified_answer", "secret"), "7"),
    "solution": "$7$",
    "reward_model": {"ground_truth": "7"},
    "tests": ["assert add(3, 4) == 7"],
    "metadata": {"source_dataset": "chain_sum"},
}
REQUEST = GroupRequest(1, 0, 0, ROW, ROW["prompt"], range(1), (0,), 1.0)
REPLY = r"It is $\boxed{7}$. #### 7"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:python|yaml)")])
def test_the_examples_run(page, tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for number, code in enumerate(blocks(page, "python")):
        named = re.match(r"# (\w+\.py)\b", code)
        (path := Path(named[1] if named else f"block_{number}.py")).write_text(code)
        runpy.run_path(str(path))
    for text in blocks(page, "yaml"):
        for variable in re.findall(r"\$\{env:(\w+)\}", text):
            monkeypatch.setenv(variable, "made-up")
        tree = parse_yaml(text, page)
        config = load_config(merge({"model": BASE["model"]} if "tasks" in tree else BASE, tree))
        config.train.composer.callbacks.clear()  # those need Composer, which has an environment of its own
        map_code(config, lambda code: ":" in str(code) and user_code.load(code, page))
        for name, task in config.by_task().items():
            given = tree if name is None else tree["tasks"][name]
            task.rollout.mcp_servers.clear()  # a page's servers are not this test's to connect to
            for reward in load_rewards(task.rewards):
                reward.check(ROW, Task(task.rollout).lends_environments)
                if reward.runs_in_worker:
                    call(reward)
            if task.rollout.environment or task.rollout.tools:
                rollout = {key: getattr(task.rollout, key) for key in given["rollout"]}
                made, engine, prompter = parts(model_folder(stops=0), [REPLY], **rollout)
                episode, _ = asyncio.run(runner_for(made, engine, prompter).run(REQUEST, 0))
                assert episode.error is None and episode.turns


def call(reward):
    ids = np.arange(4)
    transcript = Transcript(
        REPLY, [*ROW["prompt"], {"role": "assistant", "content": REPLY}], [TokenSequence(ids, ids // 2, ids, ids)]
    )
    collector, loggers = reward.collector(1)
    value = reward.function(**reward.arguments(REQUEST, [(Episode(1, 0, 0, 0), transcript)], 1) | loggers)
    ((score, _),) = collector.results(asyncio.run(value) if inspect.iscoroutine(value) else value)
    assert score is not None


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"`((?:baton|tests|benchmarks|recipes|controller|actors|rewards)/[\w/-]+\.py)\b", text):
        assert (ROOT / path).exists() or (ROOT / "baton" / path).exists(), path


def test_the_keys_that_other_tools_keys_map_to_exist():
    keys = dict(config_keys())
    ours = " ".join(re.findall(r"(?m)^\|.*\|(.*)\|$", PAGES["moving.md"].read_text()))
    named = set(re.findall(r"`(\w+\.[\w.]+)`", ours))
    assert len(named) > 30 and named - keys.keys() == set()
