"""Layouts of the train ranks that are refused before the run."""

import pytest

from baton.errors import ConfigError

CONTEXT = {"replicas": 2, "context_parallel": 2}


@pytest.mark.parametrize("key", ["shard_size", "context_parallel"])
def test_a_group_must_divide_the_ranks(load, key):
    assert getattr(load("", "train.replicas=6", f"train.{key}=3").train, key) == 3
    with pytest.raises(ConfigError, match=rf"train\.{key}: 4 does not divide .* one of: 1, 2, 3, 6\."):
        load("", "train.replicas=6", f"train.{key}=4")


@pytest.mark.parametrize("setting", ["shard_size=2", "context_parallel=2", "offload=true"])
def test_composer_refuses_what_only_the_torch_backend_does(load, setting):
    with pytest.raises(ConfigError, match=rf"train\.{setting.partition('=')[0]}: .* train\.backend: torch"):
        load("", "train.replicas=4", "train.backend=composer", f"train.{setting}")


def test_context_parallelism_is_refused_for_any_model_that_cannot_be_packed(check, model_folder):
    bloom = model_folder("bloom")
    refusal = f"train.context_parallel: {bloom} cannot share a sequence among ranks"
    assert check(train=CONTEXT)[2] == ""
    assert refusal in check(train=CONTEXT, model={"name": bloom})[2]
    assert refusal in check(train=CONTEXT, teacher={"name": bloom}, algorithm={"name": "distill"})[2]
