"""Whether vLLM can serve a run's LoRA adapter, and the engine arguments with which it does."""

from __future__ import annotations

from typing import Any

from baton.actors.rollout.engines.vllm.model import architecture
from baton.actors.weights.adapters import adapted_names
from baton.config.schema import LoraConfig
from baton.models.loading import without_weights
from baton.models.stored.model import StoredModel

ADAPTER_ID = 1000  # vLLM's warm-up takes the ids from 1 on
SLOT_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's sizes, known here so that planning needs no vLLM

# These are tested. vLLM accepts adapters for more, but ignores any part that it has no layer for. With adapters on, it
# also runs a mixture's experts on other kernels.
_FAMILIES = ("Llama", "Mistral", "Ministral3", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Granite", "Phi3")
_TARGETS = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj"}


class VllmLora:
    """A LoRA run as vLLM sees it. If there is an `obstacle`, the trainers send merged weights instead."""

    def __init__(
        self, stored: StoredModel, lora: LoraConfig, float32_on_gpu: bool, engine_args: dict[str, Any]
    ) -> None:
        assert lora.rank
        self.rank = lora.rank
        self.layers = adapted_names(without_weights(stored), lora.targets)
        self._kinds = sorted({name.rpartition(".")[2] for name in self.layers})
        self.obstacle = self._find_obstacle(architecture(stored), float32_on_gpu, engine_args)

    def __str__(self) -> str:
        if self.obstacle:
            return f"LoRA merged into the weights, which can round small updates away: {self.obstacle}"
        return "LoRA unmerged"

    def arguments(self) -> dict[str, Any]:
        slot_rank = min(rank for rank in SLOT_RANKS if rank >= self.rank)
        return {"enable_lora": True, "max_lora_rank": slot_rank, "lora_target_modules": self._kinds}

    def request(self) -> Any:
        """Names the adapter that the workers already hold. vLLM requires a path, and this one cannot be read."""
        from vllm.lora.request import LoRARequest

        return LoRARequest("policy", ADAPTER_ID, "/dev/null/adapter")

    def _find_obstacle(self, name: str, float32_on_gpu: bool, engine_args: dict[str, Any]) -> str | None:
        if not engine_args.get("enable_lora", True):
            return "rollout.engine_args.enable_lora is false"
        if engine_args.get("load_format") == "dummy":
            return "rollout.engine_args.load_format leaves vLLM without the base model"
        if name.removesuffix("ForCausalLM") not in _FAMILIES:
            return f"vLLM's adapters are not known to be right for {name}"
        if others := [kind for kind in self._kinds if kind not in _TARGETS]:
            return f"vLLM's adapters are not known to be right for this model's {', '.join(others)}"
        if self.rank > (most := engine_args.get("max_lora_rank", max(SLOT_RANKS))):
            return f"vLLM's adapters have a rank of at most {most}"
        if float32_on_gpu:
            return "vLLM's adapters on GPUs cannot be float32"
        return None
