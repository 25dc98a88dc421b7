"""The process of an actor without a GPU, whether it is forked from the fork server or started anew."""

import asyncio
import os
import random
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import ray
from harness import is_running, settings, wait_for

from baton.actors.worker import Worker
from baton.config.load import load_config
from baton.controller.cluster import ray_runtime
from baton.controller.cluster.launch import on_first_node
from baton.controller.cluster.placement import plan
from baton.controller.cluster.reservation import Reservation

SIZE = 256 << 20


@pytest.fixture
def spawner(ray_cluster, tmp_path):
    """`with spawner(**config) as spawn`; spawn() starts an actor, and returns a way to run functions in it."""

    class Probe(Worker):
        def run(self, function):
            return function()

    @contextmanager
    def open_spawner(forked=True, **changes):
        config = load_config(settings(tmp_path, "unused", cluster={"device": "cpu"}, **changes))
        with ExitStack() as stack:
            if forked:
                stack.enter_context(on_first_node(config))
            placement = plan(config, ray_runtime.nodes())
            placement.train[0].threads = 3
            reserved = Reservation(config, placement)
            stack.callback(reserved.release)
            asyncio.run(reserved.wait())

            def spawn():
                actor = reserved.spawn(Probe, placement.train[0])
                return lambda function: ray.get(actor.run.remote(function))

            yield spawn

    return open_spawner


@pytest.mark.parametrize(
    ("forked", "env", "share_kept"),
    [(True, {}, 1), (False, {"STARTS": "anew"}, 1), (False, {"GLIBC_TUNABLES": ""}, 0)],
)
def test_a_worker_keeps_freed_memory_unless_told_not_to(spawner, forked, env, share_kept):
    def churn():
        before = psutil.Process().memory_info().rss
        block = b"x" * SIZE
        del block
        return (psutil.Process().memory_info().rss - before) / SIZE

    with spawner(forked, env=env) as spawn:
        run = spawn()
        assert run(lambda: "torch" in sys.modules) == forked
        assert run(churn) == pytest.approx(share_kept, abs=0.1)
        assert not run(lambda: os.environ.get("GLIBC_TUNABLES"))  # it is not passed on to the user's subprocesses


def test_forks_have_their_own_threads_random_numbers_and_fate(spawner):
    def draws():
        import numpy
        import torch

        return random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()

    def threads_of_a_new_thread():
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor().submit(sys.modules["torch"].get_num_threads).result()

    with spawner() as spawn:
        first, second = spawn(), spawn()
        assert first(lambda: os.getppid()) == second(lambda: os.getppid())
        assert first(threads_of_a_new_thread) == 3
        assert len({*first(draws), *second(draws)}) == 6
        doomed = psutil.Process(first(lambda: os.getpid()))
        del first  # Ray ends an actor that nobody holds, and its process group
        wait_for(lambda: not is_running(doomed))
        assert second(lambda: 1) == spawn()(lambda: 1) == 1


def test_imports_see_the_configs_variables_and_actors_still_start_once_the_server_is_dead(spawner, tmp_path):
    def hub_home():
        from huggingface_hub import constants

        return "torch" in sys.modules, constants.HF_HOME

    with spawner(env={"HF_HOME": str(tmp_path), "GLIBC_TUNABLES": ""}) as spawn:
        run = spawn()
        assert run(hub_home) == (True, str(tmp_path))
        server = psutil.Process(run(lambda: os.getppid()))
        server.kill()
        wait_for(lambda: not is_running(server))
        assert spawn()(hub_home) == (False, str(tmp_path))
        assert run(lambda: 1) == 1
