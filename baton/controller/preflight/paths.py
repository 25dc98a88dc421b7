"""What is said about how the models will be computed."""

from __future__ import annotations

from baton.config.schema import Config
from baton.controller.cluster.placement import Placement
from baton.models.text.chat import ChatFormat


def describe(paths: dict[str, str]) -> str:
    """`paths` has an entry for each of the policy, the reference, the teacher and the engine that the run has."""
    return "\n  ".join(["Paths:", *(f"{name}: {path}" for name, path in paths.items())])


def rope_warnings(config: Config, chat: ChatFormat, placement: Placement) -> list[str]:
    """The trainer takes LongRoPE's frequencies from a sequence's whole length, which a sampler cannot know."""
    rope = getattr(chat.model_config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope" or not (placement.rollout and placement.train):
        return []
    if chat.max_context <= (switch := rope["original_max_position_embeddings"]):
        return []
    affected = "every shorter sequence" if placement.engine == "vllm" else "a reply that crosses that length"
    return [
        f"Warning: {config.model.name} changes its RoPE frequencies above {switch:,} tokens, so the sampler and the "
        f"trainer will differ on {affected}. Set model.max_context: {switch} if your episodes fit in that."
    ]
