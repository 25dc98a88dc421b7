"""How each family runs on vLLM. It needs no vLLM itself; with_vllm/test_vllm_families.py makes the runs."""

from baton.actors.rollout.engines.vllm_model import architecture
from baton.config.schema import ModelConfig
from baton.models.stored.model import StoredModel

# The families that vLLM's CPU build cannot run, and why. Each of the others has matched transformers after an update.
NOT_RUN = {}


def vllm_class(folder):
    """The architecture that Baton asks vLLM for."""
    return architecture(StoredModel(ModelConfig(name=str(folder))))
