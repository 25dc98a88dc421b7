"""A Hugging Face reward model as the config declares it. The weights are loaded by its own actor alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from baton.config.schema import RewardConfig
from baton.errors import ConfigError, one_line
from baton.types import Message


@dataclass
class RewardModel:
    """The settings of a `reward_model` reward. As a function, it picks the messages that the model scores."""

    model: str
    device: Literal["auto", "cpu"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    label: int | None = None
    max_tokens: int | None = None
    batch_tokens: int = 8192
    trust_remote_code: bool = False
    revision: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "batch_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name}: expected 1 or more, got {value}.")

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def __call__(self, episode: dict[str, Any]) -> list[Message]:
        """What the model is to read."""
        return episode["messages"]

    def check(self, key: str) -> None:
        """Checks that the model has a scoring head, from its config and tokenizer alone."""
        from transformers import AutoConfig, AutoTokenizer

        try:
            config = AutoConfig.from_pretrained(self.model, **self.hub_options)
            AutoTokenizer.from_pretrained(self.model, **self.hub_options)
        except Exception as error:  # the hub, transformers and tokenizers each have their own
            raise ConfigError(
                f"{key}.args.model: cannot read the config and tokenizer of '{self.model}'. {one_line(error)}"
            ) from None
        kinds = config.architectures or []
        count = config.num_labels
        if not self.trust_remote_code and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise ConfigError(
                f"{key}.args.model: '{self.model}' is a {' or '.join(kinds) or 'model'} with no scoring head. "
                "Name one that was saved from AutoModelForSequenceClassification."
            )
        if not (count == 1 if self.label is None else 0 <= self.label < count):
            raise ConfigError(f"{key}.args.label: the model's outputs are {config.id2label}. Give the number of one.")


def declared_models(configs: Sequence[RewardConfig]) -> dict[int, dict[str, Any]]:
    """The `args` of each reward model, by its place under `rewards`."""
    return {index: config.args for index, config in enumerate(configs) if config.fn == "reward_model"}
