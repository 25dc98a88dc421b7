"""What the tensors of one train rank take: all the time, and at the peak of a step."""

from __future__ import annotations

import math

import torch

from baton.actors.train.policy import rows_per_chunk
from baton.algorithms.parts import Algorithm
from baton.config.schema import Config
from baton.controller.cluster.memory.sizes import Block, ModelSizes, measure
from baton.models.attention.tree import length_on_gpu

_FLOAT32 = 4


class TrainerMemory:
    """Estimates for one config, in bytes. Its `activation_checkpointing` and `offload` count as off if they are null.

    It follows how FSDP2 moves a block: gathered for its pass while the next is fetched, with a whole gradient in the
    compute dtype, which is copied to float32 and scattered.
    """

    def __init__(self, config: Config, dtype: torch.dtype, on_gpu: bool) -> None:
        train = config.train
        self.policy = measure(config.model, dtype, config.lora)
        self.frozen = _frozen_models(config, dtype)
        self.has_critic = Algorithm(config.algorithm, config.rollout).needs_values
        self._config = config
        self._on_gpu = on_gpu
        self._value_bytes = dtype.itemsize
        self._is_composer = train.backend == "composer"
        self._is_ddp = self._is_composer and train.composer.fsdp is None
        self._shards = 1 if self._is_ddp else train.shard_size or train.replicas
        self._offloads = bool(train.offload) and on_gpu
        # Whether a pass works on copies of the weights, and whether all of those last until its backward pass.
        self._gathers = dtype != torch.float32 or self._offloads or (train.replicas > 1 and not self._is_ddp)
        self._keeps_copies = self._shards == 1 and not config.lora.rank and not self._offloads
        if self._is_composer:  # unsharded, its autocast makes the copies
            self._keeps_copies = self._shards == 1 or not (train.composer.fsdp or {}).get("reshard_after_forward", True)

    def weights(self) -> float:
        """This rank's shard of every model: float32 where it is trained, and the compute dtype where it is frozen."""
        trained = self.policy.trained
        base_bytes = _FLOAT32 if self._is_composer else self._value_bytes
        policy = trained * _FLOAT32 + (self.policy.parameters - trained) * base_bytes
        frozen = sum(model.parameters for model in self.frozen.values()) * self._value_bytes
        all_shards = self._config.train.shard_size or self._config.train.replicas  # DDP is only for the policy
        return policy / self._shards + (frozen + policy * self.has_critic) / all_shards

    def between_steps(self) -> float:
        """The weights and the optimizers' moments."""
        moments = 2 * self._gradient() if self._config.train.optimizer == "adamw" else 0
        return self.weights() + moments * (1 + self.has_critic)

    def state(self) -> float:
        """That and a gradient, which the policy and the critic have in turn. DDP's buckets are a second one."""
        has_buckets = self._is_ddp and self._config.train.replicas > 1
        return self.between_steps() + self._gradient() * (1 + has_buckets)

    def on_device(self) -> float:
        """The part of the `state` that is not offloaded."""
        return 0 if self._offloads else self.state()

    def offloaded(self) -> float:
        """The `state` on the host. Each weight and gradient is pinned, which rounds it up to a power of two."""
        shards = [math.ceil(size / self._shards) for size in self.policy.tensors]
        waste = sum(map(_power_of_two, shards)) / sum(shards) - 1
        return self.state() + waste * (self.weights() + self._gradient())

    def peak(self, tokens: int) -> float:
        """For a step of several micro-batches, whose largest has `tokens`. All of them may have a loss."""
        own_tokens = tokens / self._config.train.context_parallel
        phases = [
            self._at_head(own_tokens),
            self._in_last_layer(own_tokens),
            self._at_root(),
            self._in_optimizer(),
            *(self._in_frozen_pass(model, own_tokens) for model in self.frozen.values()),
        ]
        return self.on_device() + max(phases)

    def _at_head(self, tokens: float) -> float:
        """The forward pass has saved everything, and a chunk of logits is made and differentiated."""
        policy = self.policy
        rows = min(tokens, rows_per_chunk(policy.vocabulary, self._on_gpu))
        logits = rows * policy.vocabulary
        head_gradient = self._head_gradient()
        earlier_chunks = head_gradient if tokens > rows else 0
        forward = logits * self._logit_bytes(policy)
        backward = logits * self._value_bytes + head_gradient
        states = 2 * tokens * policy.hidden * self._value_bytes  # the rows with a loss, and their gradient
        held = self._gathered() + self._in_flight(in_use=0) + self._saved(tokens) + states
        return held + earlier_chunks + max(forward, backward)

    def _in_last_layer(self, tokens: float) -> float:
        """Its backward pass comes while every other layer's activations are still there."""

        def working(layer: Block) -> float:
            again = self._saved_by(layer, tokens) if self._config.train.activation_checkpointing else 0
            computing = again + 2 * layer.largest_saved * tokens + layer.trained * self._value_bytes / 2
            reducing = self._reduction(layer) - (0 if again else self._saved_by(layer, tokens))
            earlier_reduction = layer.trained * _FLOAT32 if self._gathers and again else 0
            return max(computing + earlier_reduction, reducing)

        held = self._gathered() + self._in_flight(in_use=1) + self._saved(tokens) + self._head_gradient()
        return held + max(map(working, self.policy.layers), default=0)

    def _at_root(self) -> float:
        """The activations are gone. The embedding's gradient is made, and reduced together with the head's."""
        root = self.policy.root
        gradients = root.trained * self._value_bytes + (2 * self._head_gradient() if self.policy.is_tied else 0)
        if not self._gathers:
            return gradients
        first_layer = max((layer.trained for layer in self.policy.layers), default=0) * _FLOAT32
        computing = root.parameters * self._value_bytes + gradients + first_layer
        return max(computing, self._reduction(root), 2 * root.parameters * self._value_bytes)

    def _in_optimizer(self) -> float:
        """AdamW is fused, and has no temporaries. SGD's weight decay copies the gradient."""
        train = self._config.train
        copies = train.optimizer == "sgd" and train.weight_decay and not self._offloads
        return self._gradient() if copies else 0

    def _in_frozen_pass(self, model: ModelSizes, tokens: float) -> float:
        """The policy may still be gathered from a pass of its own."""
        layer = max((layer.parameters for layer in model.layers), default=0)
        gathered = (model.root.parameters + max(3 * layer, model.root.parameters)) * self._value_bytes
        activations = max((self._saved_by(layer, tokens) for layer in model.layers), default=0)
        rows = min(tokens, rows_per_chunk(model.vocabulary, self._on_gpu))
        logits = rows * model.vocabulary * self._logit_bytes(model)
        return self._gathered() + (gathered if self._gathers else 0) + max(activations, logits)

    def _saved(self, tokens: float) -> float:
        policy = self.policy
        if self._config.train.activation_checkpointing:
            in_layers = len(policy.layers) * tokens * policy.hidden * self._value_bytes
        else:
            in_layers = sum(self._saved_by(layer, tokens) for layer in policy.layers)
        return in_layers + policy.root.saved * tokens

    def _saved_by(self, layer: Block, tokens: float) -> float:
        """`tokens` are this rank's. On GPUs, attention pads a long pack to a power of two."""
        ranks = self._config.train.context_parallel
        whole = round(tokens * ranks)
        padded = length_on_gpu(whole) if self._on_gpu else whole
        exchanged = layer.attention / 3 * tokens if ranks > 1 else 0  # its output, before and after the all-to-all
        padding = layer.attention * (padded - whole) / ranks
        return layer.saved * tokens + layer.saved_by_pair * tokens**2 + padding + exchanged

    def _gathered(self) -> float:
        """Whole weights in the compute dtype that last through a pass. The critic's stay from its last one."""
        if not self._gathers:
            return 0
        kept = self.policy.parameters if self._keeps_copies else self.policy.root.parameters
        return kept * self._value_bytes * (1 + self.has_critic)

    def _in_flight(self, in_use: int) -> float:
        """Gathered layers. Sharded ranks have two at any time, since they fetch ahead."""
        layers = 2 if self._shards > 1 else in_use
        if not self._gathers or self._keeps_copies:
            return 0
        return layers * max((layer.parameters for layer in self.policy.layers), default=0) * self._value_bytes

    def _reduction(self, block: Block) -> float:
        """The float32 copy of a block's gradient, beside either the gradient itself or this rank's part of the sum."""
        if not self._gathers:
            return block.trained * self._value_bytes
        gloo_copy = _FLOAT32 if self._config.train.replicas > 1 and not self._on_gpu else 0
        return block.trained * (_FLOAT32 + max(self._value_bytes, _FLOAT32 / self._shards + gloo_copy))

    def _gradient(self) -> float:
        return self.policy.trained * _FLOAT32 / self._shards

    def _head_gradient(self) -> float:
        policy = self.policy
        return policy.vocabulary * policy.hidden * self._value_bytes if policy.root.trained else 0

    def _logit_bytes(self, model: ModelSizes) -> int:
        """Logits and log-probs in float32. The entropy and its gradient take three more tensors of that size."""
        copies = 5 if self._config.algorithm.entropy_coef else 2
        soft_cap = self._value_bytes if getattr(model.config, "final_logit_softcapping", None) else 0
        return copies * _FLOAT32 + soft_cap


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _frozen_models(config: Config, dtype: torch.dtype) -> dict[str, ModelSizes]:
    """With LoRA, the default reference shares the policy's weights."""
    sources = {}
    if config.reference.name or (config.algorithm.needs_reference and not config.lora.rank):
        sources["reference"] = config.reference.like(config.model)
    if config.teacher.name:
        sources["teacher"] = config.teacher.like(config.model)
    return {name: measure(source, dtype) for name, source in sources.items()}
