"""The TrainActor: one rank of the train group. It exposes the Learner and its backend as Ray methods."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import ray

from baton.actors.worker import Setup, Worker, on_node
from baton.errors import ConfigError
from baton.support.storage import replace_file
from baton.types import Batch, Episode, Receipt, StepResult, TrainOptions, fetch

if TYPE_CHECKING:
    import numpy as np

    from baton.actors.train.batching.rank_batch import Fetch
    from baton.actors.train.parallel.background_writer import BackgroundWriter
    from baton.actors.train.parallel.shard_index import Index
    from baton.actors.weights.link import Address, Link

T = TypeVar("T")


class _Abandoned(Exception):
    pass


class TrainActor(Worker):
    """One train rank, from the start of a fleet until it closes or rolls back.

    All of torch's work runs on one thread, which records a heartbeat as it advances. The event loop stays free, so it
    can always tell the controller whether that work has stalled.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._thread = ThreadPoolExecutor(1, "train")
        self._last_heartbeat: float | None = None
        self._abandoning = False
        self._stores: dict[int | None, Any] = {}
        self._links: dict[int, Link] = {}
        self._writer: BackgroundWriter | None = None  # once the rank has started

    def stalled_for(self) -> float:
        working = 0.0 if (heartbeat := self._last_heartbeat) is None else time.monotonic() - heartbeat
        return max(working, self._writer.stalled_for()) if self._writer else working

    async def listen(self, replica: int | None) -> Address:
        """Hosts the rendezvous for a rollout replica's link, or with None for the train group."""
        from baton.actors.weights.link import host_store

        self._stores[replica], address = host_store(self.setup.host, self.link_timeout)
        return address

    async def start(self, rank: int, address: Address) -> dict[str, str]:
        """Joins the train group and loads the models. Returns how each is computed, by its role."""
        self._rank = rank
        await self._work(lambda: self._start(address))
        return self._learner.paths()

    def compute_dtype(self) -> str:
        return str(self._backend.dtype).removeprefix("torch.")

    async def connect(self, replica: int, ranks: int) -> bool:
        """Opens the link to a rollout replica. It waits on its own thread, so a missing replica blocks no training."""
        from baton.actors.weights.link import Link

        store = self._stores[replica]
        try:
            arguments = store, 0, ranks + 1, self.setup.host, self.device, self.link_timeout
            link = await asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), Link, *arguments)
        except RuntimeError:
            return False
        if self._stores[replica] is store:
            self._links[replica] = link
        return True

    async def train(self, batch: Batch, options: TrainOptions | None = None) -> StepResult | None:
        """Collective. Rank 0 returns the result, unless the step was abandoned.

        All ranks raise StepRefused if the user's loss or input fails before any weight has changed.
        """
        started = time.perf_counter()
        result = await self._passes(lambda: self._learner.step(*_arguments(batch, options or TrainOptions())))
        if result is not None:
            result.metrics["time/learner"] = time.perf_counter() - started
        return result

    async def train_ahead(self, batch: Batch, options: TrainOptions) -> None:
        """Collective. Starts on the gradient of some groups, which `train` uses if the whole batch agrees with it."""
        await self._passes(lambda: self._learner.train_ahead(*_arguments(batch, options)))

    async def logprobs(
        self, batch: Batch, model: Literal["policy", "reference", "teacher"], temperature: float | None
    ) -> list[np.ndarray] | None:
        """Collective. Rank 0 returns an array over each episode's trained tokens, unless the call was abandoned."""
        return await self._passes(lambda: self._learner.logprobs(batch.episodes, _fetcher(batch), model, temperature))

    async def _passes(self, function: Callable[[], T]) -> T | None:
        """Runs work that `abandon` can interrupt. Only rank 0 returns its result."""
        self._abandoning = False
        try:
            result = await self._work(function)
        except _Abandoned:
            return None
        finally:
            await self._work(self._release_memory)
        return result if self._rank == 0 else None

    def abandon(self) -> None:
        """Stops `train` or `logprobs` at its next forward pass, unless the weights have already changed."""
        self._abandoning = True

    async def send_weights(self, version: int, replicas: list[int], adapter_only: bool) -> tuple[Receipt, list[int]]:
        """Collective. Returns what this rank sent, and the replicas whose links broke."""
        from baton.actors.weights.adapters import adapter_weights
        from baton.actors.weights.link import send_weights

        def weights() -> Any:
            backend = self._backend
            file_layout = self.setup.engine == "vllm"
            for weight in adapter_weights(backend) if adapter_only else backend.weights(backend.dtype, file_layout):
                # The wait may be for a stuck replica, so give the controller time to blame that one first.
                self._last_heartbeat = time.monotonic() + 2 * self.setup.config.cluster.stuck_timeout
                yield weight

        def send() -> tuple[Receipt, list[int]]:
            sent = send_weights(weights(), version, links)
            self._release_memory()  # on a shared GPU, vLLM is about to take back its cache
            return sent

        links = {replica: self._links[replica] for replica in replicas}
        return await self._work(send)

    async def leave_device(self) -> None:
        """Frees the GPU for the replica that shares it, until this rank's next pass."""
        await self._work(self._learner.leave_device)

    def disconnect(self, replica: int) -> None:
        """Ends a transfer that is waiting for a lost replica."""
        if replica in self._links:
            self._links[replica].close()

    async def save(self, folder: str) -> str | None:
        from baton.actors.train.parallel.shard_files import save_tensors

        return await self._work(lambda: save_tensors(self._learner.tensors(), folder, self._heartbeat))

    async def reserve_snapshot(self, ranks_on_node: int) -> None:
        writer = self._writer
        assert writer
        await self._work(lambda: writer.reserve(self._learner.tensors(), ranks_on_node))

    async def begin_save(self, folder: str, ranks_on_node: int) -> bool:
        """Returns once training may go on. False means that a snapshot had no room, so this waited for the write."""
        writer = self._writer
        assert writer
        return await self._work(lambda: writer.begin(self._learner.tensors(), folder, ranks_on_node, self._heartbeat))

    async def end_save(self) -> Index | str:
        """Waits for this rank's file. Returns its part of the checkpoint's index, or what went wrong."""
        assert self._writer
        return await asyncio.wrap_future(self._writer.written)

    async def load(self, folder: str) -> None:
        from baton.actors.train.parallel.shard_files import load_tensors

        await self._work(lambda: load_tensors(self._learner.tensors(), folder, self._heartbeat))

    async def export(self, folder: Path, node: str) -> str | None:
        """Writes the model into `folder` on the Ray node `node`. Returns why it could not, if so."""
        from baton.actors.train.export import model_files

        gather = self._backend.gather

        def gather_with_heartbeat(*arguments: Any) -> Any:
            """Only the leading rank writes files, so this is how the others show that they advance."""
            whole = gather(*arguments)
            self._heartbeat()
            return whole

        def write() -> str | None:
            problem = None
            self._backend.gather = gather_with_heartbeat
            try:
                for name, data in model_files(self._backend, leader=self._rank == 0):
                    # After a failure the loop goes on without writing, because the other ranks wait in its gathers.
                    problem = problem or _write_on(node, folder / name, data)
                    self._heartbeat()
            finally:
                self._backend.gather = gather
            return problem

        return await self._work(write)

    def _heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()

    def _allow_time_to_load(self) -> None:
        self._last_heartbeat = time.monotonic() + self.setup.config.cluster.start_timeout

    def _before_pass(self) -> None:
        import torch

        from baton.actors.train.parallel.collectives import all_reduce

        self._heartbeat()
        abandon = self._abandoning and not self._learner.updating
        if all_reduce(torch.tensor(int(abandon), device=self.device), "MAX"):  # all ranks stop at the same pass
            raise _Abandoned

    async def _work(self, function: Callable[[], T]) -> T:
        def watched() -> T:
            self._heartbeat()
            try:
                return function()
            finally:
                self._last_heartbeat = None

        return await asyncio.get_running_loop().run_in_executor(self._thread, watched)

    def _start(self, address: Address) -> None:
        from datetime import timedelta

        import torch.distributed as dist

        from baton.actors.threads import half_the_threads
        from baton.actors.train.backends.factory import open_backend
        from baton.actors.train.learner import Learner
        from baton.actors.train.parallel.background_writer import BackgroundWriter
        from baton.actors.train.warm_up import warm_up
        from baton.actors.weights.link import join_store

        config = self.setup.config
        dist.init_process_group(
            "nccl" if self.device.type == "cuda" and self.setup.trainers_own_gpus else "gloo",
            store=join_store(address, self.link_timeout),
            rank=self._rank,
            world_size=config.train.replicas,
            timeout=timedelta(seconds=self.link_timeout),
        )
        with half_the_threads():
            self._backend = open_backend(config, self.device)
            self._backend.before_pass = self._before_pass
            self._backend.before_loading = self._allow_time_to_load
            self._learner = Learner(config, self._backend)
        self._writer = BackgroundWriter()
        if not self._backend.weights_are_finite():
            raise ConfigError(f"model.name: {config.model.name} has weights that are not finite.")
        if self.device.type == "cuda":
            self._allow_time_to_load()
            warm_up(self._backend, config.train.microbatch_tokens)
        self._release_memory()

    def _release_memory(self) -> None:
        if self.setup.colocated:
            import torch

            torch.cuda.empty_cache()


def _arguments(batch: Batch, options: TrainOptions) -> tuple[int, list[Episode], Fetch, TrainOptions, list[Any]]:
    """For the learner. Two episodes have the same key if they have the same transcript and the same kind of loss."""
    kind = options.loss_digest, options.advantages is None, *sorted(options.columns)
    return batch.step, batch.episodes, _fetcher(batch), options, [(kind, *stored) for stored in batch.transcripts]


def _fetcher(batch: Batch) -> Fetch:
    return lambda indices: fetch([batch.transcripts[index] for index in indices])


def _write_on(node: str, path: Path, data: bytes) -> str | None:
    if node != ray.get_runtime_context().get_node_id():
        return on_node(_write_on, node).remote(node, path, data).future().result()
    try:
        replace_file(path, data)
    except OSError as error:
        return error.strerror or str(error)
    return None
