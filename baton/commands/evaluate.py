"""`baton eval`: scoring one model on `data.eval`, in a folder of its own inside `output_dir`."""

from __future__ import annotations

import asyncio
import json
import math
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from baton.config.data import eval_key
from baton.config.save import public_tree
from baton.config.schema import INTERACTIVE, Config, LoraConfig
from baton.config.tasks import in_task
from baton.config.tree import dump_yaml
from baton.controller.cluster.launch import Connect
from baton.controller.data.sets import CheckedRows, eval_block
from baton.controller.evaluation import held_out_metrics
from baton.controller.fleet.http_access import with_api_key
from baton.controller.fleet.supervision import Fleet
from baton.controller.health import Health
from baton.controller.outputs.console import Console
from baton.controller.outputs.episode_files import episode_lines
from baton.controller.outputs.run_folder import RunFolder, finite
from baton.controller.preflight import folder_checks
from baton.controller.preflight.memory_checks import with_memory_plan
from baton.controller.preflight.problems import Problems
from baton.controller.preflight.readiness import check_task, place
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.signals import first_of, run_stoppable, unless_stopped
from baton.errors import BatonError, ConfigError
from baton.rewards.weighting import RewardWeights
from baton.support.storage import replace_file


def run(config: Config, connect: Connect, trained: bool = False) -> None:
    config, console, problems = eval_config(config, trained), Console(), Problems()
    checked = check_task(config, problems)
    with problems.collect():
        folder_checks.check_writable(config)
    problems.raise_any()
    assert checked is not None
    sets = [rows for rows in checked.eval_sets if rows.can_score and rows.has_prompts]
    if not sets:
        raise ConfigError(
            "rewards: `baton eval` scores samples, so it needs a reward and a rollout replica. For a model's held-out "
            "loss or its KL to a teacher, call evaluate() on a baton.Session."
        )
    config = replace(config, data=checked.config.data, tasks=checked.config.tasks)
    checked.start.merge_adapter()
    loaded = checked.start.config  # its model is a whole one, even if model.name is a checkpoint or an adapter
    health = Health(config, lambda _, message: console.say(message))

    async def until_scored(stop: asyncio.Event) -> None:
        own = with_api_key(in_own_folder(config), console)
        with_whole_model = replace(own, model=loaded.model, lora=loaded.lora)
        fleet = Fleet(with_whole_model, placement, health.replacing, lambda _: None)
        try:
            await unless_stopped(stop, first_of(score(own, sets, fleet, console), fleet.supervise()))
        finally:
            await fleet.close()

    with connect():
        placement = with_memory_plan(loaded, place(config, with_trainers=False), checked.lengths)
        folder_checks.check_nodes(loaded, placement)
        for note in checked.notes + placement.memory.lines:
            console.say(note)
        for rows in checked.eval_sets:
            if not (rows.can_score and rows.has_prompts):
                console.say(in_task(rows.task, f"{eval_key(rows.name)}: left out, because nothing scores its samples."))
        announce(config, sets, console)
        try:
            run_stoppable(until_scored)
        except (OSError, WorkerLost) as error:
            raise BatonError(f"The evaluation cannot go on: {error}") from error


def eval_config(config: Config, trained: bool) -> Config:
    """With the model to be scored, and without what only training or serving needs."""
    folder, problems = RunFolder(config), []
    if not config.has_held_out_rows:
        problems.append("data.eval: there are no held-out rows to score. Name them, as in data.eval=test.jsonl.")
    if trained and not _has_trained_model(config):
        problems.append(f"--trained: {folder.path} holds no finished run. Set output_dir to one that has finished.")
    if problems:
        raise ConfigError(*problems)
    model = replace(config.model, name=str(folder.model), revision=None) if trained else config.model
    lora = LoraConfig(adapter=None if trained else config.lora.adapter)
    train = replace(config.train, step=config.train.step and INTERACTIVE)  # the step is not called, so it is not loaded
    rollout = replace(config.rollout, http=False)
    algorithm = replace(config.algorithm, replay_routing=False)
    return replace(config, model=model, train=train, lora=lora, rollout=rollout, algorithm=algorithm)


def announce(config: Config, sets: list[CheckedRows], console: Console) -> None:
    name, trained = config.model.name, RunFolder(config).model
    for rows in sets:
        view = rows.view(config)
        console.say(
            f"Evaluating {name} on {view.data.eval}: {len(rows.usable):,} rows x {view.eval.generations} samples."
        )
    if _has_trained_model(config) and trained.resolve() != Path(name).resolve():
        console.say(f"That is not the model that this run trained. Add --trained to evaluate {trained}.")


def in_own_folder(config: Config) -> Config:
    """Makes a new folder for the results and the workers' logs, so a run in `output_dir` can go on undisturbed."""
    parent = Path(config.output_dir, "evals")
    parent.mkdir(parents=True, exist_ok=True)
    name = time.strftime("%Y%m%d-%H%M%S")
    for folder in (parent / (f"{name}-{attempt}" if attempt > 1 else name) for attempt in count(1)):
        with suppress(FileExistsError):
            folder.mkdir()
            break
    (folder / "logs").mkdir()
    replace_file(folder / "config.yaml", dump_yaml(public_tree(config)).encode())
    return replace(config, output_dir=str(folder))


async def score(config: Config, sets: list[CheckedRows], fleet: Fleet, console: Console) -> None:
    await fleet.open(0)
    batch = await fleet.dispatcher.submit(eval_block(config, sets, 0), 0)
    rewards = RewardWeights(config).rewards(batch.episodes)
    metrics = held_out_metrics(config, sets, batch, rewards)

    folder, scored = Path(config.output_dir), [None if math.isnan(reward) else reward for reward in rewards.tolist()]
    names = [rows.name for rows in sets for _ in rows.usable]  # by group
    more = [{"set": names[episode.group]} if names[episode.group] else {} for episode in batch.episodes]
    lines = episode_lines(batch, scored, [None] * len(scored), more)
    await asyncio.to_thread(replace_file, folder / "episodes.jsonl", lines)
    sources = {rows.label: rows.view(config).data.eval for rows in sets}
    about = {"model": config.model.name, "data": sources.get("", sources), "rows": sum(len(s.usable) for s in sets)}
    replace_file(folder / "result.json", json.dumps(about | finite(metrics), indent=1).encode())

    why = next((f" {in_task(e.task, f'Row {e.row}')}:\n{e.error}" for e in batch.episodes if e.error), "")
    if (unscored := scored.count(None)) == len(scored):
        raise BatonError(f"No episode got a score. They are in {folder / 'episodes.jsonl'}.{why}")
    if unscored:
        console.say(f"Warning: {unscored} of {len(scored)} episodes are unscored, and are not in the figures.{why}")
    console.evaluation(f"of {config.model.name}", metrics)
    console.say(f"Figures and episodes: {folder}")


def _has_trained_model(config: Config) -> bool:
    folder = RunFolder(config)
    return (folder.path / "run.json").is_file() and bool(folder.state().get("finished")) and folder.model.is_dir()
