"""The algorithm's parts, loaded."""

from baton.config.schema import Config


def training_identity(config: Config) -> dict[str, str]:
    return {"train.optimizer": config.train.optimizer}
