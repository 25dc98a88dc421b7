"""An engine and a trainer that take turns on one device, each in a process of its own as in a run, but without Ray."""

import gc
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import reference
import tiny
import torch
import torch.distributed as dist
from backend_suite import _SLOW_IMPORTS, as_batch, start
from engine_suite import Rig
from torch._dynamo.utils import counters

from baton.actors.rollout.engines.torch_engine import TorchEngine
from baton.actors.train.warm_up import warm_up
from baton.actors.weights.adapters import adapter_weights
from baton.actors.weights.link import Link, host_store, send_weights

HOST = "127.0.0.1"
TIMEOUT = 240
_side = None  # of this process


class Process:
    """Holds a side. Calling one of its methods gives a future of the result and the seconds that it took."""

    def __init__(self, side):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self._pool = ProcessPoolExecutor(1, context)
        self._started = self._pool.submit(_hold, side)

    def __getattr__(self, method):
        return lambda *arguments: self._pool.submit(_call, method, arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        psutil.Process(self._started.result()).kill()
        self._pool.shutdown(cancel_futures=True)


def _hold(side):
    global _side
    _side = side
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    return os.getpid()


def _call(method, arguments):
    started = time.perf_counter()
    result = getattr(_side, method)(*arguments)
    if _side.on_gpu:
        torch.cuda.synchronize()
    return result, time.perf_counter() - started


class Side:
    def __init__(self, workload, lora):
        self.workload, self.lora = workload, lora
        self.on_gpu = workload.device == "cuda"
        self.device = torch.device("cuda:0" if self.on_gpu else "cpu")

    def memory(self):
        """The GiB that torch holds of the GPU now, and at its peak."""
        return [size / 2**30 for size in (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved())]

    def profiler(self):
        kinds = torch.profiler.ProfilerActivity
        return torch.profiler.profile(activities=[kinds.CUDA if self.on_gpu else kinds.CPU])

    def top_kernels(self, profiler):
        time_of = "self_device_time_total" if self.on_gpu else "self_cpu_time_total"
        kernels = sorted(profiler.key_averages(), key=lambda kernel: -getattr(kernel, time_of))
        return [f"{getattr(each, time_of) / 1000:9.1f} ms {each.count:7} x {each.key[:90]}" for each in kernels[:12]]


class EngineSide(Side):
    def start(self):
        config = tiny.config(self.workload.folder, self.workload.dtype, lora=self.lora)
        self.rig = Rig(
            lambda: TorchEngine(config.model, self.device, lora=config.lora if self.lora else None),
            self.workload.folder,
            self.workload.gap,
            load=lambda folder: None,
        )
        self.engine = self.rig.engine
        return self.engine.describe()

    def connect(self, address):
        self.rig.run(self.engine.connect(address, HOST, TIMEOUT))

    def sample(self, requests):
        return self.rig.sample(*requests)

    def sample_without_graphs(self, requests):
        decoder = self.engine.decoder
        graph, decoder.shortcut = decoder.shortcut, None
        decoder.clear()
        self.sample(requests)
        decoder.shortcut = graph

    def profile(self, requests):
        profiler = self.profiler()
        self.rig.run(self.engine._call(profiler.start))  # on the engine's thread
        self.sample(requests)
        self.rig.run(self.engine._call(profiler.stop))
        return self.top_kernels(profiler)

    def graphs(self):
        graph = self.engine.decoder.shortcut
        return graph.captures, graph.failure

    def sleep(self):
        self.rig.run(self.engine.sleep())

    def load_weights(self):
        return self.rig.run(self.engine.load_weights())


class TrainerSide(Side):
    def start(self):
        workload = self.workload
        dist.init_process_group(
            "nccl" if self.on_gpu else "gloo", store=host_store(HOST, TIMEOUT)[0], rank=0, world_size=1
        )
        settings = {"optimizer": "adamw", "lr": 1e-5, "max_tokens_per_microbatch": workload.microbatch_tokens}
        self.backend, self.learner = start(workload.folder, workload.device, workload.dtype, lora=self.lora, **settings)
        return self.learner.paths()["policy"]

    def warm_up(self):
        warm_up(self.backend, self.workload.microbatch_tokens)

    def compiles(self):
        return counters["stats"]["unique_graphs"]

    def listen(self):
        self.store, address = host_store(HOST, TIMEOUT)
        return address

    def connect(self):
        self.link = Link(self.store, 0, 2, HOST, self.device, TIMEOUT)

    def train(self, episodes, step):
        metrics = self.learner.step(step, *as_batch(episodes, step)).metrics
        torch.cuda.empty_cache()
        return metrics

    def profile(self, episodes, step):
        with self.profiler() as profiler:
            self.train(episodes, step)
        return self.top_kernels(profiler)

    def leave_device(self):
        self.learner.leave_device()

    def send_weights(self, version):
        weights = adapter_weights(self.backend) if self.lora else self.backend.weights(self.backend.dtype)
        sent = send_weights(weights, version, {0: self.link})
        torch.cuda.empty_cache()
        return sent

    @torch.no_grad()
    def gap_to_transformers(self, sequences):
        """The mean difference between the sampler's log-probs and those of the starting model in float32."""
        model, gaps = reference.load(self.workload.folder, dtype=torch.float32).to(self.device), []
        for sequence in sequences:
            with self.device:
                plain = reference.logprobs(model, sequence["token_ids"]).tolist()
            sampled = zip(plain, sequence["logprobs"][1:], sequence["loss_mask"][1:])
            gaps += [abs(expected - found) for expected, found, is_sampled in sampled if is_sampled]
        del model
        gc.collect()
        torch.cuda.empty_cache()
        return sum(gaps) / len(gaps)
