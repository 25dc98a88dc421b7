"""The model that Baton asks vLLM for: the language model alone and unquantised, just as the trainer holds it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from baton.models.stored.model import StoredModel

# In vLLM these hold no tensor but parameters, which an update replaces, and buffers, which vLLM saves as it sleeps.
_ONLY_PARAMETERS_AND_BUFFERS = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
# These add tensors that no update carries, or load the model in another way.
_EXTRA_TENSORS = (
    "speculative_config",
    "spec_method",
    "spec_model",
    "quantization",
    "quantization_config",
    "enable_lora",
    "model_impl",
)


def architecture(stored: StoredModel) -> str:
    """The name by which vLLM chooses its class."""
    if stored.has_tower or not stored.config.architectures:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(stored.config.get_text_config())].__name__
    return stored.config.architectures[0]


def caches_prefixes_on_cpus(stored: StoredModel) -> bool:
    """Recurrent state is cached only with chunked prefill, which is off there. Latent attention never is."""
    config = stored.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    is_recurrent = any(kind == "linear_attention" or not kind.endswith("attention") for kind in kinds)
    return not (is_recurrent or getattr(config, "kv_lora_rank", None))


def update_restores_everything(stored: StoredModel, arguments: dict[str, Any]) -> bool:
    """Whether vLLM may discard the model as it sleeps, given its engine arguments. An adapter's base is not sent."""
    has_extras = (
        any(arguments.get(name) for name in _EXTRA_TENSORS) or arguments.get("kv_cache_dtype", "auto") != "auto"
    )
    return architecture(stored) in _ONLY_PARAMETERS_AND_BUFFERS and not has_extras


def model_arguments(stored: StoredModel, scratch: Path) -> dict[str, Any]:
    """vLLM's engine arguments for this model. `scratch` is an empty folder that lasts as long as the engine."""
    config = stored.language_config()
    # For Mistral's repositories vLLM would prefer a second set of files, whose tensors have other names and layouts.
    arguments: dict[str, Any] = {"revision": stored.source.revision, "config_format": "hf", "load_format": "hf"}
    if not stored.is_plain:
        config.architectures = [architecture(stored)]
        config.save_pretrained(scratch)
        arguments |= {"hf_config_path": str(scratch), "load_format": "baton"}
    rope = getattr(config, "rope_parameters", None) or {}
    if beta := rope.get("llama_4_scaling_beta"):  # Ministral 3 scales far queries, and vLLM looks for that elsewhere
        scaling = {"beta": beta, "original_max_position_embeddings": rope["original_max_position_embeddings"]}
        arguments["hf_overrides"] = {"llama_4_scaling": scaling}
    return arguments
