"""The bytes of one weight update, with and without LoRA, at real sizes: python benchmarks/lora_sync.py

The models have no weights, so zeros of each tensor's shape go over a real link. Headers are counted too.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from baton.actors.train.backends.torch_backend import TorchBackend
from baton.actors.train.lora import add_adapters
from baton.actors.train.policy import Policy
from baton.actors.weights.adapters import adapter_weights
from baton.actors.weights.link import Link, host_store, join_store, send_weights
from baton.config.schema import LoraConfig, ModelConfig, TrainConfig
from baton.models.loading import without_weights
from baton.models.stored.model import StoredModel

QWEN_7B = transformers.Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
CPU, HOST = torch.device("cpu"), "127.0.0.1"


class CountingLink(Link):
    moved = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.uses_host_memory = False  # so that every byte is broadcast

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        self.moved += tensor.nbytes
        return super()._broadcast(tensor)


def bytes_received(source: ModelConfig, rank: int | None) -> int:
    model = without_weights(StoredModel(source))
    if rank:
        add_adapters(model, LoraConfig(rank=rank), source, seed=0)
    backend = TorchBackend(TrainConfig(optimizer="sgd"), "float32", torch.device("meta"), Policy(model, 1.0))
    backend.device, backend.dtype = CPU, torch.bfloat16
    backend.gather = lambda tensor, dtype: torch.zeros(tensor.shape, dtype=dtype)
    store, address = host_store(HOST, 300)
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(lambda: CountingLink(join_store(address, 300), 1, 2, HOST, CPU, 300))
        sender, receiver = CountingLink(store, 0, 2, HOST, CPU, 300), joining.result()
        pool.submit(receiver.receive, lambda bucket: None)
        _, broken = send_weights(adapter_weights(backend) if rank else backend.weights(backend.dtype), 1, {0: sender})
    assert not broken
    return receiver.moved


with tempfile.TemporaryDirectory() as folder:
    QWEN_7B.save_pretrained(folder)
    full = bytes_received(ModelConfig(name=folder), None)
    print(f"Qwen2.5-7B's shape in bfloat16, every weight: {full / 1e6:,.0f} MB")
    for rank in (8, 16, 32, 64):
        moved = bytes_received(ModelConfig(name=folder), rank)
        print(f"LoRA of rank {rank} on every linear layer: {moved / 1e6:,.0f} MB, {moved / full:.2%}")
