"""`baton check --smoke`: the real workers meet the longest sequences that the config allows, before a run does."""

from __future__ import annotations

import asyncio
import secrets
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import numpy as np
import ray

from baton.config.schema import Config
from baton.config.tasks import in_task
from baton.controller.checkpoints.store import Checkpoints
from baton.controller.cluster.placement import Placement
from baton.controller.fleet.supervision import Fleet
from baton.controller.outputs.console import Console
from baton.controller.preflight.inputs import Checked
from baton.controller.schedule.dispatch import WorkerLost
from baton.controller.signals import first_of, unless_stopped
from baton.errors import BatonError
from baton.types import Batch, Episode, Stored, TokenSequence, Transcript


async def smoke_test(
    config: Config, checked: Checked, placement: Placement, console: Console, stop: asyncio.Event
) -> None:
    root = config.checkpoint.dir or str(Path(config.output_dir))
    scratch = Checkpoints(
        replace(config, checkpoint=replace(config.checkpoint, dir=f"{root}/smoke-{secrets.token_hex(4)}"))
    )

    def give_up(failure: WorkerLost) -> None:
        raise failure

    async def exercise() -> None:
        await fleet.open(0)
        for task in config.by_task():
            if requests := checked.first_requests(task, count=1):
                batch = await fleet.dispatcher.submit(requests, 0)
                if error := next((episode.error for episode in batch.episodes if episode.error), None):
                    raise BatonError(in_task(task, f"An episode failed.\n{error}"))
                console.say(in_task(task, f"Sampled and scored a group of {len(batch.episodes)}."))
        for step in (1, 2):  # the second follows a weight transfer
            await fleet.trainers.train(longest := _longest_batch(placement.memory.apply(config), checked, step))
            await fleet.publish()
        console.say(f"Trained on sequences of {longest.episodes[0].total_tokens:,} tokens, and sent the weights.")
        try:
            await fleet.trainers.save(scratch.folder(0))
        except OSError as error:
            raise BatonError(f"checkpoint.dir: saving failed. {error}") from None
        console.say("Saved a checkpoint.")
        if config.train.step is not None:
            console.say("train.step was loaded, but not called. Try it with train.steps=1 in another output_dir.")

    fleet = Fleet(replace(config, rollout=replace(config.rollout, http=False)), placement, give_up, print)
    try:
        await unless_stopped(stop, first_of(exercise(), fleet.supervise()))
    except WorkerLost as failure:
        raise BatonError(str(failure)) from None
    finally:
        await fleet.close()
        scratch.remove_all()


def _longest_sequence(config: Config, checked: Checked, task: str | None) -> int:
    rollout, context = config.of_task(task).rollout, checked.chat.max_context
    single_turn = rollout.max_turns == 1 and not rollout.environment and not rollout.agent
    rows = next((rows for rows in checked.train_sets if rows.task == task), None)
    if rows is None and checked.train_sets:  # this task is only evaluated
        return 0
    if rows and rows.has_replies:
        return rows.longest
    if rows and rows.has_prompts and single_turn:
        return min(rows.longest + rollout.max_new_tokens, context)
    return min(config.model.max_context or context, context)  # the plan may have lowered it


def _longest_batch(config: Config, checked: Checked, step: int) -> Batch:
    """Random tokens, enough to fill a micro-batch on every rank."""
    length, task = max(
        ((_longest_sequence(config, checked, task), task) for task in config.by_task()), key=itemgetter(0)
    )
    rollout = config.of_task(task).rollout
    count = max(2, config.train.replicas * max(1, config.train.microbatch_tokens // length))
    mask = np.arange(length) >= max(1, length - rollout.token_budget)
    episodes, transcripts = [], []
    for index, ids in enumerate(
        np.random.default_rng(step).integers(len(checked.chat.tokenizer), size=(count, length))
    ):
        sizes = {"sampled_tokens": int(mask.sum()), "total_tokens": length}
        episodes.append(Episode(step, 0, 0, index, scores={"smoke": index**2}, **sizes))  # type: ignore[arg-type]
        transcripts.append(Transcript("", [], [TokenSequence(ids, mask, np.zeros(length, np.float32), ids * 0)]))
    bundle = ray.put(transcripts)
    return Batch(step, episodes, [Stored(bundle, place) for place in range(count)])
