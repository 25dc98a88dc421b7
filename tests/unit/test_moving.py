"""Tasks that were written for TRL, verl and compose-rl."""

import asyncio
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
from harness import ROOT, settings
from scripted import ScriptedEngine, assert_token_exact, runner_for

from baton.actors.rollout.episodes.prompting import Prompter
from baton.config.load import load_config
from baton.controller.data.draws import PromptSource
from baton.controller.data.rows import Rows
from baton.controller.preflight.inputs import Problems, check_inputs
from baton.errors import ConfigError
from baton.rewards.pool import RewardPool
from baton.rewards.shape import unfinished

QUESTION = [{"role": "user", "content": "What is the number?"}]


class EachItsOwn(ScriptedEngine):
    """Member i of a group says reply i."""

    def generate(self, request):
        return ScriptedEngine(self.chat, [self.replies[request.seed[-2]]]).generate(request)


@pytest.fixture
def run(tmp_path, model_folder):
    """From a config and its data, through the checks, to each row's scored group. Only the sampling is scripted."""

    def run(rows, replies, kind=ScriptedEngine, size=2, **changes):
        tree = settings(tmp_path, model_folder(stops=0), **changes)
        tree["rollout"] |= {"max_new_tokens": 400, "generations_per_prompt": size}
        if isinstance(rows, list):
            Path(tree["data"]["train"]).write_text("\n".join(map(json.dumps, rows)))
        else:
            tree["data"]["train"] = str(rows)
        checked = check_inputs(config := load_config(tree), problems := Problems())
        problems.raise_any()
        engine = kind(checked.chat, replies)

        async def main():
            pool = RewardPool(config.rewards, 1)
            runner, groups = runner_for(config, engine, Prompter(checked.chat), pool), []
            try:
                for request in PromptSource(config, checked.train_sets).block(1, len(checked.train_sets[0].usable)):
                    group = [pair async for part in runner.run_group(request) for pair in part]
                    groups.append(sorted(group, key=lambda pair: pair[0].index))
                return groups
            finally:
                pool.close()
                await asyncio.sleep(0.1)

        return asyncio.run(main()), engine

    return run


def test_every_reward_in_the_trl_package_gives_what_trl_gets_from_it(run):
    import accelerate
    import torch
    import trl.rewards
    from trl import GRPOTrainer

    factories = {
        "get_cosine_scaled_reward": {"max_len": 60},
        "get_repetition_penalty_reward": {"ngram_size": 2, "max_penalty": -0.5},
        "get_soft_overlong_punishment": {"max_completion_len": 40, "soft_punish_cache": 25},
    }
    names = [name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))]
    assert len(names) == 6
    rows = [{"prompt": QUESTION, "solution": solution} for solution in (r"$\frac{1}{2}$", "unreadable")]
    replies = [
        r"<think>Hm.</think> It is \boxed{0.5}",
        r"\boxed{\frac12}",
        r"<think>no no no no no no no no</think>\boxed{3}",
    ]
    rewards = [{"fn": f"trl.rewards:{name}", "args": factories.get(name, {})} for name in names]
    groups, engine = run(rows, replies, EachItsOwn, size=3, rewards=rewards)
    episodes = [episode for group in groups for episode, _ in group]

    functions, logged = [getattr(trl.rewards, name) for name in names], {}
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device=torch.device("cpu"), is_main_process=False),
        args=SimpleNamespace(report_to=[]),
        reward_funcs=[f(**factories[name]) if name in factories else f for name, f in zip(names, functions)],
        reward_func_names=names,
        reward_processing_classes=[None] * len(names),
        state=SimpleNamespace(global_step=0),
        environments=None,
        _log_completion_extra=logged.setdefault,
        _log_metric=None,
    )
    accelerate.PartialState(cpu=True)  # TRL's logger needs one
    chat = engine.chat
    ids = [
        [token for letter in text for token in chat.encode(letter)] + [chat.tokenizer.eos_token_id] for text in replies
    ]
    completions = [[{"role": "assistant", "content": text}] for text in replies]
    inputs = [row for row in rows for _ in replies]
    expected = GRPOTrainer._calculate_rewards(trainer, inputs, [QUESTION] * 6, completions * 2, ids * 2).numpy()
    assert [episode.error for episode in episodes] == [None] * 6
    np.testing.assert_allclose(
        np.array([[e.scores[name] for name in names] for e in episodes], float), expected, rtol=1e-6
    )
    assert all(len(set(column)) > 1 for column in expected[:3].T) and np.isnan(expected[3:]).any()
    assert {name: [episode.extras[name] for episode in episodes] for name in logged} == logged != {}


class Counter:
    def __init__(self):
        self.lock, self.thread, self.resets = threading.Lock(), threading.get_ident(), 0  # a lock cannot be pickled

    def reset(self, **row):
        assert row.keys() == {"prompt", "goal"}
        self.value, self.goal, self.resets = 0, row["goal"], self.resets + 1
        if self.goal < 0:
            raise ValueError("no such goal")
        return f" Reach {self.goal}."

    def step(self, amount: int) -> int:
        """Doubles the counter, then adds to it.

        Args:
            amount: How much to add.
        """
        assert threading.get_ident() == self.thread
        self.value = 2 * self.value + amount
        return self.value

    def _hidden(self):
        pass

    async def get_reward(self):
        return float(self.value == self.goal)


class Oracle:
    def reset(self, **_):
        pass

    def ask(self) -> str:
        """Asks the oracle."""
        return "Yes."


def steps(*amounts):
    return "".join(f'<tool_call>{{"name": "step", "arguments": {{"amount": {n}}}}}</tool_call>' for n in amounts)


def test_trl_environments_are_chosen_by_row_reused_and_lent_to_rewards(run):
    def resets(environments, **_):
        return [getattr(environment, "resets", None) for environment in environments]

    def shape(prompts, completions, **kwargs):
        assert len({id(environment) for environment in kwargs["environments"]}) == 2
        return [{"score": 0, "seen": [m["content"] for m in p + c[1:]]} for p, c in zip(prompts, completions)]

    rows = [{"prompt": QUESTION, "environment": "count", "goal": goal} for goal in (5, 6, -1, 5)]
    rows.append({"prompt": QUESTION, "environment": "oracle"})
    rollout = {"environment": {"count": Counter, "oracle": lambda: Oracle()}, "max_turns": 3}
    groups, engine = run(rows, [steps(1, 3), "Done."], rewards=[resets, shape], rollout=rollout)
    assert [[episode.scores for episode, _ in group] for group in groups] == [
        [{"environment": 1, "resets": 1, "shape": 0}] * 2,
        [{"environment": 0, "resets": 2, "shape": 0}] * 2,
        [{}] * 2,
        [{"environment": 1, "resets": 1, "shape": 0}] * 2,  # the instances that raised are gone
        [{"resets": None, "shape": 0}] * 2,
    ]
    assert groups[0][0][0].extras["seen"] == ["What is the number? Reach 5.", "1", "5", "Done."]
    assert "no such goal" in groups[2][0][0].error
    assert "The tools are: ask." in groups[4][0][0].extras["seen"][1]
    counting, asking = (engine.chat.decode(groups[i][0][1].sequences[0].token_ids) for i in (0, 4))
    assert "How much to add" in counting and "How much to add" not in asking
    assert not any(name in counting for name in ("oracle", "_hidden", "get_reward", "self"))


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        (
            {"environment": "cont"},
            {"rollout": {"environment": {"count": Counter}, "max_turns": 2}},
            "row 0.*must be one of: count",
        ),
        ({}, {"rollout": {"environment": {"count": Counter}, "max_turns": 2}}, "needs a column 'environment'"),
        ({}, {"rollout": {"environment": Counter}}, "rollout.max_turns: with 1 turn"),
        ({}, {"rollout": {"environment": Oracle, "max_turns": 2}, "rewards": []}, "nothing would score"),
        ({}, {"rollout": {"environment": lambda: 3}}, "or with reset and tools"),
        ({"meta": {"a": 1}}, {"rewards": [{"fn": "math", "columns": {"answer": "meta.b"}}]}, "row 0.*no 'meta.b'"),
        ({"prompt": [5, 10**6]}, {}, "row 0.*outside the model's vocabulary"),
        ({"prompt": [5] * 4096}, {}, "row 0.*no room to reply"),
        ({"prompt": [5]}, {"data": {"system_prompt": "Hi."}}, "row 0.*used as it is"),
    ],
)
def test_mistakes_are_refused_before_any_episode(run, row, changes, message):
    with pytest.raises(ConfigError, match=message):
        run([{"prompt": QUESTION} | row], [], **changes)


def test_a_verl_file_scores_verls_parquet(run, tmp_path):
    (tmp_path / "verl.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n"
        "    right = solution_str == ground_truth\n"
        "    return {'score': right + bonus, 'acc': right, 'source': data_source, 'info': extra_info}\n"
    )
    row = {"data_source": "openai/gsm8k", "prompt": QUESTION, "ability": "math"}
    row |= {"reward_model": {"style": "rule", "ground_truth": "72"}, "extra_info": {"split": "train", "index": 0}}
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "train.parquet")
    rewards = [
        {"fn": f"{tmp_path}/verl.py:compute_score", "args": {"bonus": 2}},
        {"fn": "gsm8k", "columns": {"answer": "reward_model.ground_truth"}},
    ]
    (group,), _ = run(tmp_path / "train.parquet", ["72", "7"], EachItsOwn, rewards=rewards)
    assert [episode.scores for episode, _ in group] == [
        {"compute_score": 3, "gsm8k": 1},
        {"compute_score": 2, "gsm8k": 0},
    ]
    info = {"split": "train", "index": 0, "num_turns": 1}
    assert [e.extras for e, _ in group] == [
        {"acc": acc, "source": "openai/gsm8k", "info": info} for acc in (True, False)
    ]


COMPRESSIONS = [None, "zstd", "zstd:7", "gz", "br", "bz2", "snappy"]
CHATS = [{"messages": QUESTION, "metadata": {"verified_answer": str(i), "note": "é" * 40}} for i in range(30)]
IDS = [1, 70, 71, 72, 300, 0, 1]  # no text tokenises to these
KINDS = {
    "int": -3,
    "uint8": np.uint8(200),
    "float32": np.float32(0.5),
    "str": "",
    "str_int": 10**30,
    "str_float": 0.1,
    "bytes": "é".encode(),
    "ndarray": np.arange(600, dtype=np.int16).reshape(2, 300),
    "ndarray:int32": np.array([1, 2], np.int32),
    "ndarray:float64:2,1": np.ones((2, 1)),
}


@pytest.fixture(scope="module")
def mds(tmp_path_factory):
    packages = Path(os.environ.get("MDS_WRITER") or Path(sys.prefix, "mds-writer"))
    if not packages.is_dir():
        pytest.skip("`make install` fetches MDSWriter")
    folder, chat = tmp_path_factory.mktemp("mds"), {"messages": "json", "metadata": "json"}
    tokenised = {"prompt": np.array(IDS, np.int64).tobytes(), "verified_answer": "4"}
    jobs = {f"{codec}/train": (chat, CHATS, codec) for codec in COMPRESSIONS} | {
        "ids": ({"prompt": "bytes", "verified_answer": "str"}, [tokenised], None),
        "kinds": ({kind: kind for kind in KINDS}, [KINDS], None),
        "pickled": ({"prompt": "pkl"}, [{"prompt": "a"}], None),
    }
    work = [
        (
            {"out": str(folder / name.replace(":", "-")), "columns": columns, "compression": codec, "size_limit": 4096},
            samples,
        )
        for name, (columns, samples, codec) in jobs.items()
    ]
    subprocess.run([sys.executable, ROOT / "tests/write_mds.py", packages], input=pickle.dumps(work), check=True)
    return folder


def read(folder):
    return list(Rows(str(folder), "train", None, ["prompt"], "data.train"))


@pytest.mark.parametrize("codec", COMPRESSIONS)
def test_mds_shards_give_their_samples_in_order(mds, codec):
    folder = mds / str(codec).replace(":", "-")
    assert len(list(folder.glob("train/shard.*"))) > 1
    assert read(folder) == [row | {"verified_answer": str(i)} for i, row in enumerate(CHATS)]


def test_mds_encodings_are_read_or_refused(mds, tmp_path):
    assert read(mds / "kinds") == [{kind: np.array(value).tolist() for kind, value in KINDS.items()} | {"bytes": "é"}]
    with pytest.raises(ConfigError, match="'prompt' is stored as pkl"):
        read(mds / "pickled")
    shard = shutil.copytree(mds / "ids", tmp_path / "cut") / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ConfigError, match="Copy the whole folder again"):
        read(shard.parent)


def test_both_of_compose_rls_loaders_data_is_played_and_scored(mds, run):
    rewards = [
        {"fn": "gsm8k", "columns": {"answer": "verified_answer"}},
        {"fn": lambda prompt: len(prompt), "name": "n"},
    ]
    (group,), engine = run(mds / "ids", ["4"], rewards=rewards)
    assert [prompt for prompt, _ in engine.turns] == [IDS, IDS]
    assert group[0][0].scores == {"gsm8k": 1, "n": len(engine.chat.decode(IDS, special=False))}
    engine.turns.pop()
    assert_token_exact(group[0][1], engine)
    groups, _ = run(mds / "zstd", ["4"], rewards=rewards, data={"prompt_column": "messages"})
    assert [group[0][0].scores["gsm8k"] for group in groups] == [i == 4 for i in range(30)]


def test_the_guide_keeps_bad_generation_end_a_penalty_and_says_how_verls_turns_differ():
    guide = (ROOT / "docs/moving.md").read_text()
    assert "For `bad_generation_end` drop the minus sign" in guide
    assert [abs(-2) * unfinished(reason) for reason in ("length", "stop")] == [-2, 0]
    assert '`extra_info["num_turns"]` is the number of replies. verl counts the other turns too' in guide
