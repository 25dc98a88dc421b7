"""The `composer` backend: the update is made by a real Composer Trainer.

The whole run is one `fit`, so Composer's events fire as they do anywhere else, and durations such as `0.1dur` mean a
fraction of the run; a `ba` is one optimizer step. The fit runs on a thread of its own, and its data loader waits for
each batch. It takes turns with `update`, so only one of the two threads is ever in a collective call. An update past
`train.steps` repeats the run's last batch number, in a new `fit`. Running out of memory also ends a fit, and the update
is made again in a new one.
"""

from __future__ import annotations

import math
import os
import queue
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from baton.actors.train.backends.composer_parts import build_parts, fsdp_settings, import_composer
from baton.actors.train.backends.interface import Backend, PackAndLoss, filler_microbatch, learning_rate
from baton.actors.train.parallel.agreement import AttemptFailed, commit, is_out_of_memory
from baton.actors.train.parallel.collectives import all_reduce, world_size
from baton.actors.train.parallel.sharding import layers
from baton.actors.train.policy import Policy, TokenOutputs
from baton.config.schema import TrainConfig
from baton.types import Metrics

composer = import_composer()


class ComposerBackend(Backend):
    def __init__(
        self, train: TrainConfig, dtype: str, device: torch.device, policy: Policy, updates_per_step: int, seed: int
    ) -> None:
        super().__init__(train, dtype, device)
        self._seed = seed
        # Each rank sees one device, so to Composer each is a node of its own.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=str(dist.get_rank()))
        self.policy = policy.float()
        self._per_step = updates_per_step
        self.optimizer = self.make_optimizer()
        self.microbatches: Sequence[PackAndLoss] = []
        self.metrics: Metrics = {}
        self.accept: Callable[[], bool] = lambda: True
        self.interruption: Exception | None = None  # what `before_pass` raised during this update
        self._total_updates = train.steps * self._per_step
        self._batches: queue.SimpleQueue[list[dict[str, Any]]] = queue.SimpleQueue()
        self._idle: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._fit: threading.Thread | None = None
        parts = build_parts(train.composer)
        self._schedulers = parts["schedulers"]
        fsdp = fsdp_settings(train.composer) if world_size() > 1 else None
        self.trainer = composer.Trainer(
            model=_Model(self),
            optimizers=self.optimizer,
            train_dataloader=composer.DataSpec(
                _Loader(self._batches, self._idle),
                split_batch=lambda batch, _: batch,
                get_num_samples_in_batch=lambda batch: len(batch) if isinstance(batch, list) else 1,
                get_num_tokens_in_batch=_count_tokens,
            ),
            max_duration=f"{self._total_updates}ba",
            device_train_microbatch_size=1,
            algorithms=[*parts["algorithms"], _Clip(self)],  # after a batch, the last algorithm runs first
            callbacks=parts["callbacks"],
            loggers=[_Collect(self)],
            parallelism_config={"fsdp": fsdp} if fsdp else None,
            # Composer would turn on TF32, and float32 would no longer match the sampler.
            device=composer.devices.DeviceGPU(allow_tf32=False) if device.type == "cuda" else "cpu",
            precision="amp_bf16" if device.type == "cuda" and self.dtype == torch.bfloat16 else "fp32",
            seed=seed % 2**31,
            spin_dataloaders=False,
            progress_bar=False,
        )
        self._is_replicated = world_size() > 1 and not fsdp
        if self._is_replicated:  # DDP's own collective calls take no vote, so `average_gradients` stands in for them
            self.trainer.state.model.require_backward_grad_sync = False
            self.trainer.state.model.require_forward_param_sync = False

    def update(
        self, microbatches: Sequence[PackAndLoss], step: int, number: int, accept: Callable[[], bool]
    ) -> Metrics:
        self.allocate_optimizer_state()
        state = self.trainer.state
        done = (step - 1) * self._per_step + number
        position = min(done, self._total_updates - 1)
        state.timestamp = state.timestamp.copy(batch=position, batch_in_epoch=position)
        if self._fit is None:
            self._fit = threading.Thread(target=self._run_fit, daemon=True)
            self._fit.start()
            self._wait()
        rate = learning_rate(self.train, step) * math.prod(scheduler(state) for scheduler in self._schedulers)
        self.set_learning_rate(rate)
        composer.utils.reproducibility.seed_all(hash((self._seed, done, dist.get_rank())) % 2**31)
        self.microbatches = microbatches or [filler_microbatch()]
        self.metrics = {"lr": rate}
        self.accept = accept
        self.interruption = None
        packs = [pack for pack, _ in self.microbatches]
        self._batches.put([{"index": i, "input_ids": torch.from_numpy(pack.ids)[None]} for i, pack in enumerate(packs)])
        self._wait()
        self.optimizer.zero_grad()
        if self.interruption is not None:
            raise self.interruption
        return self.metrics

    def microbatch(self, index: int) -> PackAndLoss:
        """An exception would end the fit, so an update that was interrupted runs its remaining passes on fillers."""
        return self.microbatches[index] if self.interruption is None else filler_microbatch()

    def average_gradients(self) -> None:
        """Over the ranks, unless FSDP has done it."""
        if not self._is_replicated:
            return
        for parameter in self.trained().values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            all_reduce(parameter.grad).div_(world_size())

    def precision(self) -> AbstractContextManager[Any]:
        return composer.core.get_precision_context(self.trainer.state.precision)

    def _run_fit(self) -> None:
        try:
            self.trainer.fit()
            outcome = None
        except BaseException as error:
            outcome = error
            # The pass's graph goes now, and on this thread, where activation checkpointing has left its hooks.
            self.trainer.state.outputs = self.trainer.state.loss = None
            traceback.clear_frames(error.__traceback__)
        self._fit = None
        self._idle.put(outcome)

    def _wait(self) -> None:
        if error := self._idle.get():
            raise error


def _count_tokens(batch: Any) -> int:
    return sum(map(_count_tokens, batch)) if isinstance(batch, list) else batch["input_ids"].numel()


class _Loader:
    """Composer's data loader. Being asked for a batch means that the previous update is over."""

    def __init__(self, batches: queue.SimpleQueue[Any], idle: queue.SimpleQueue[Any]) -> None:
        self._batches = batches
        self._idle = idle

    def __iter__(self) -> Iterator[Any]:
        while True:
            self._idle.put(None)
            yield self._batches.get()


class _Model(composer.ComposerModel):  # type: ignore[name-defined]
    def __init__(self, backend: ComposerBackend) -> None:
        super().__init__()
        self._backend = backend
        self.policy = backend.policy
        blocks = set(layers(self.policy))
        self.policy.fsdp_wrap_fn = blocks.__contains__  # type: ignore[assignment]

    def train(self, mode: bool = True) -> _Model:
        """Dropout stays off, or the trainer's log-probs would not be the sampler's."""
        return super().train(False)

    def forward(self, batch: dict[str, Any]) -> TokenOutputs:
        if self._backend.interruption is None:
            try:
                self._backend.before_pass()
            except Exception as error:
                if isinstance(error, AttemptFailed) or is_out_of_memory(error):  # some rank makes no more passes
                    raise
                self._backend.interruption = error
        pack, _ = self._backend.microbatch(batch["index"])
        return self.policy(pack)

    def loss(self, outputs: TokenOutputs, batch: dict[str, Any]) -> torch.Tensor:
        """Composer averages over micro-batches and ranks, and the loss is a sum over both."""
        _, loss = self._backend.microbatch(batch["index"])
        return loss(outputs) * len(self._backend.microbatches) * world_size()


class _Clip(composer.Algorithm):  # type: ignore[name-defined]
    """Clips the gradient, and drops it if the update must not be made."""

    def __init__(self, backend: ComposerBackend) -> None:
        self._backend = backend

    def match(self, event: Any, state: Any) -> bool:
        return event == composer.Event.AFTER_TRAIN_BATCH

    def apply(self, event: Any, state: Any, logger: Any) -> None:
        self._backend.average_gradients()
        norm = self._backend.metrics["grad_norm"] = self._backend.clip_gradients()
        if not (self._backend.interruption is None and self._backend.accept() and math.isfinite(norm)):
            self._backend.optimizer.zero_grad()  # the optimizer skips parameters that have no gradient
        commit()  # even for a dropped gradient, since Composer's own collective calls follow


class _Collect(composer.loggers.LoggerDestination):  # type: ignore[name-defined]
    """What the user's callbacks log becomes part of the step's metrics."""

    def __init__(self, backend: ComposerBackend) -> None:
        self._backend = backend

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                self._backend.metrics[f"composer/{name}"] = float(value)
