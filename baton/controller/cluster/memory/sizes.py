"""How much memory a model's weights, activations and cache take, found without its weights.

The model's own code runs one pass on the meta device, where tensors have shapes but no data. What autograd saves
in that pass is what it would save on a GPU, so no family needs a formula of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from baton.actors.train import lora
from baton.actors.train.parallel.sharding import layers
from baton.config.schema import LoraConfig, ModelConfig
from baton.models.attention.packed import NAME, Layer, attend_to_itself, run_packed, use_packed_attention
from baton.models.loading import without_weights
from baton.models.recurrence.kernels import wrap_kernels
from baton.models.recurrence.scans import Scan
from baton.models.stored.model import StoredModel

_TOKENS = 1021  # a prime, so that no dimension of a model is taken for the length


@dataclass
class Block:
    """A part of a model that FSDP gathers as one: a repeated layer, or the root, which is all the rest."""

    parameters: int = 0  # with any adapters
    trained: int = 0
    saved: float = 0  # bytes a token that the forward pass keeps for the backward pass
    largest_saved: float = 0  # bytes a token, in the largest of those tensors
    attention: float = 0  # bytes a token, in the part of those that attention's own kernel saves
    saved_by_pair: float = 0  # bytes for each pair of tokens, where attention is not a fused kernel
    cache: int = 0  # bytes of keys and values a token
    window: int | None = None  # it caches only this many tokens
    state: int = 0  # bytes of recurrent state a sequence


@dataclass(frozen=True)
class ModelSizes:
    """What the plan knows of one model, in one compute dtype."""

    root: Block
    layers: list[Block]
    value_bytes: int  # of the compute dtype
    config: Any  # transformers' config of the language model
    hidden: int
    vocabulary: int
    is_tied: bool  # the output head is the embedding
    tensors: list[int]  # how many values each parameter has

    @cached_property
    def parameters(self) -> int:
        return sum(block.parameters for block in [self.root, *self.layers])

    @cached_property
    def trained(self) -> int:
        return sum(block.trained for block in [self.root, *self.layers])


_measured: dict[Hashable, ModelSizes] = {}


def measure(source: ModelConfig, dtype: torch.dtype, adapters: LoraConfig | None = None) -> ModelSizes:
    """The result is kept, since planning tries many settings."""
    adapters = replace(adapters, adapter=None) if adapters and adapters.rank else None
    local = Path(source.name, "config.json")  # a folder's model may be replaced between two runs of one process
    key = source.name, source.revision, local.is_file() and local.read_bytes(), dtype, repr(adapters)
    if key not in _measured:
        model = without_weights(StoredModel(source))
        if adapters:
            with torch.device("meta"):
                lora.add_adapters(model, adapters, source, seed=0)
        _measured[key] = _measure(model, dtype)
    return _measured[key]


def _measure(model: Any, dtype: torch.dtype) -> ModelSizes:
    stack = layers(model)
    in_layers = {parameter for layer in stack for parameter in layer.parameters()}
    root = _block_of([parameter for parameter in model.parameters() if parameter not in in_layers])
    embedding = model.get_input_embeddings().weight
    hidden = embedding.shape[1]
    is_tied = getattr(model.get_output_embeddings(), "weight", None) is embedding
    tensors = [parameter.numel() for parameter in model.parameters()]

    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None) or []
    kinds = [(types[i : i + 1], [tensor.shape for tensor in layer.parameters()]) for i, layer in enumerate(stack)]
    first_of_kind = [kinds.index(kind) for kind in kinds]
    blocks = {stack[i]: _block_of(list(stack[i].parameters())) for i in first_of_kind}
    _keep_first_layers(model, stack, max(first_of_kind, default=0) + 1)
    try:
        _Trace(model.to(dtype), root, blocks).run()
    except Exception:  # its code reads the data of a tensor, or fails in another way of its own
        for layer, block in blocks.items():
            _guess_activations(layer, block, hidden, dtype.itemsize)
    by_layer = [blocks[stack[i]] for i in first_of_kind]
    return ModelSizes(root, by_layer, dtype.itemsize, config, hidden, len(embedding), is_tied, tensors)


def _block_of(parameters: list[torch.nn.Parameter]) -> Block:
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return Block(sum(parameter.numel() for parameter in parameters), trained)


def _keep_first_layers(model: Any, stack: list[torch.nn.Module], count: int) -> None:
    """The later ones repeat these, so the pass leaves them out."""
    for module in list(model.modules()):
        if isinstance(module, torch.nn.ModuleList) and list(module) == stack:
            del module[count:]


def _guess_activations(layer: torch.nn.Module, block: Block, hidden: int, value_bytes: int) -> None:
    """As for a Llama layer whose feed-forward part is as wide as this layer's widest matrix."""
    widest = max([hidden, *(max(parameter.shape[-2:]) for parameter in layer.parameters() if parameter.ndim > 1)])
    block.saved = (14 * hidden + 4 * widest) * value_bytes
    block.largest_saved = widest * value_bytes
    block.saved_by_pair = 0
    block.cache = 2 * hidden * value_bytes


@dataclass
class _Trace:
    """One forward pass on the meta device, which adds to each block what it saves and caches."""

    model: Any
    root: Block
    blocks: dict[torch.nn.Module, Block]
    _seen: set[torch.UntypedStorage] = field(default_factory=set)
    _running: list[Block] = field(default_factory=list)

    def run(self) -> None:
        model = self.model
        wrap_kernels(model)
        self._running.append(self.root)
        self._seen.update(tensor.untyped_storage() for tensor in [*model.parameters(), *model.buffers()])
        for layer in layers(model):
            layer.register_forward_pre_hook(lambda layer, _: self._running.append(self.blocks.get(layer, Block())))
            layer.register_forward_hook(self._leave)
        # With adapters, the first layer would otherwise save less than the others that it stands for.
        model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.clone().requires_grad_())
        model.get_output_embeddings().register_forward_pre_hook(self._skip_head)
        ids = torch.zeros(_TOKENS, dtype=torch.int64, device="meta")
        with torch.enable_grad(), _WithoutData(), torch.autograd.graph.saved_tensors_hooks(self._save, lambda x: x):
            with suppress(NotImplementedError):
                use_packed_attention(model)
            if model.config._attn_implementation == NAME:
                run_packed(model, ids, ids, self._attend, self._recur)
            else:
                model(ids[None], use_cache=False)
                for block in self.blocks.values():
                    block.cache = 2 * model.get_input_embeddings().weight[0].nbytes

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def _skip_head(self, head: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """The trainer makes logits a chunk at a time, which is counted apart."""
        self._save(inputs[0])
        return inputs[0][:, :0]

    def _save(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._seen:
            return
        self._seen.add(storage)
        block = self._running[-1]
        if tensor.shape[-2:] != (_TOKENS, _TOKENS):
            block.saved += storage.nbytes() / _TOKENS
            block.largest_saved = max(block.largest_saved, storage.nbytes() / _TOKENS)
        elif self.model.config._attn_implementation == "eager":  # torch's own attention is fused on a real device
            block.saved_by_pair += storage.nbytes() / _TOKENS**2

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """A fused kernel saves its inputs and its output."""
        output = attend_to_itself(query, key, value, layer).contiguous()
        for tensor in (query, key, value, output):
            self._save(tensor)
        block = self._running[-1]
        block.attention += sum(tensor.nbytes for tensor in (query, key, value, output)) / _TOKENS
        block.cache += (key.nbytes + value.nbytes) // _TOKENS
        block.window = layer.window
        return output

    def _recur(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs, state = scan.run([tensor[None] for tensor in inputs], None)
        self._running[-1].state += state.nbytes
        return outputs[0]


class _WithoutData(TorchDispatchMode):
    """Answers for the operations that the meta device refuses."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:  # such as a length that RoPE tests
            return False if args[0].dtype == torch.bool else 0
        if func is torch.ops.aten._grouped_mm.default:  # the experts' product, which it takes only in bfloat16
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return func(*args, **(kwargs or {}))
