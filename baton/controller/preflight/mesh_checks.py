"""Refusing context parallelism for a model whose tokens cannot be divided among ranks."""

from __future__ import annotations

from baton.config.schema import Config
from baton.controller.preflight.model_checks import frozen_models, skeleton
from baton.errors import ConfigError


def check_models(config: Config) -> None:
    if config.train.context_parallel == 1:
        return
    from baton.models.probe import find_path  # slow to import, and most runs do not need it here

    for model in (config.model, *frozen_models(config).values()):
        path = find_path(skeleton(model))
        if not path.is_packed:
            raise ConfigError(
                f"train.context_parallel: {model.name} cannot share a sequence among ranks, because {path.obstacle}. "
                "Set it to 1. For long sequences, set train.activation_checkpointing or train.offload instead."
            )
