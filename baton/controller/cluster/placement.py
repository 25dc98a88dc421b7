"""Which actor goes on which node and device. A pure function of the config and the cluster's nodes."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.config.rules import needs_vllm
from baton.config.schema import Config
from baton.config.tasks import reward_models, rewards_by_key
from baton.controller.cluster.memory.settings import MemoryPlan
from baton.errors import ConfigError


@dataclass(frozen=True)
class Node:
    """A machine of the Ray cluster, with all that it offers."""

    id: str
    host: str
    cpus: float
    gpus: int


@dataclass(eq=False)
class Bundle:
    """Resources that Ray reserves as one piece."""

    node: Node
    gpus: int = 0
    cpus: float = 0


@dataclass
class ActorSlot:
    """Where one actor runs, and with how much of that node."""

    name: str
    bundle: Bundle
    gpus: list[int] = field(default_factory=list)  # places among the bundle's GPUs
    threads: int = 1


@dataclass
class Placement:
    """Every actor's slot. `colocated` means that trainers and rollout replicas take turns on the same devices."""

    engine: str
    rollout: list[ActorSlot]
    train: list[ActorSlot]
    colocated: bool
    reward: dict[int, ActorSlot] = field(default_factory=dict)  # reward models, by their place under `rewards`
    memory: MemoryPlan = field(default_factory=MemoryPlan)  # empty on CPUs

    @property
    def slots(self) -> list[ActorSlot]:
        return [*self.train, *self.rollout, *self.reward.values()]

    @property
    def bundles(self) -> list[Bundle]:
        return list(dict.fromkeys(slot.bundle for slot in self.slots))

    @property
    def trainers_own_gpus(self) -> bool:
        return len({(slot.bundle, *slot.gpus) for slot in self.train}) == len(self.train)

    def describe(self) -> list[str]:
        """A line for each node, saying which actors it holds and on what, and then the memory plan."""
        roles = [("train", self.train), ("rollout", self.rollout)]
        roles += [("reward", [slot]) for slot in self.reward.values()]
        lines = []
        for node in dict.fromkeys(bundle.node for bundle in self.bundles):
            parts = []
            for role, slots in roles:
                if here := [slot for slot in slots if slot.bundle.node == node]:
                    parts.append(_describe_slots(role, here))
            sharing = ", sharing GPUs" if self.colocated and node.gpus else ""
            lines.append(f"{node.host}: {'; '.join(parts)}{sharing}")
        return lines + self.memory.lines


def _describe_slots(role: str, slots: list[ActorSlot]) -> str:
    first = slots[0]
    count = len(first.gpus) or first.threads
    unit = "GPU" if first.gpus else "CPU thread"
    plural = "s" if count > 1 else ""
    each = " each" if len(slots) > 1 else ""
    numbers = ", ".join(slot.name.split("-")[1] for slot in slots)
    return f"{role} {numbers} ({count} {unit}{plural}{each})"


def plan(config: Config, nodes: Sequence[Node], with_trainers: bool = True) -> Placement:
    """`nodes` has the controller's first. Train ranks fill one node after another, and no replica spans nodes."""
    gpus = sum(node.gpus for node in nodes) if config.cluster.device != "cpu" else 0
    if config.cluster.device == "cuda" and not gpus:
        raise ConfigError("cluster.device: cuda was asked for, but the cluster has no GPU. Set cluster.device: auto.")
    train = [f"train-{i}" for i in range(config.train.replicas)] if with_trainers else []
    rollout = [f"rollout-{i}" for i in range(config.rollout.replicas)]
    if not train and not rollout:
        raise ConfigError("rollout.replicas: this command only samples, so it needs at least 1.")
    engine = _choose_engine(config, bool(gpus)) if rollout else "torch"
    if gpus:
        placement = _on_gpus(config, engine, [node for node in nodes if node.gpus], train, rollout)
    else:
        placement = _on_cpus(config, engine, [node for node in nodes if node.cpus] or nodes, train, rollout)
    if gpus and config.train.backend == "composer" and not placement.trainers_own_gpus:
        raise ConfigError("train.replicas: Composer needs a GPU for each. Lower it, or set train.backend: torch.")
    if rollout:  # only replicas ask the reward models
        _place_reward_models(config, placement, nodes, gpus)
    _share_cpus(config, placement)
    return placement


def on_enough_nodes(config: Config, with_trainers: bool = True) -> Placement:
    """On an imagined cluster, with as many nodes of eight GPUs as the run needs."""
    replica = config.rollout.tensor_parallel * config.rollout.pipeline_parallel
    trainers = config.train.replicas if with_trainers else 0
    sizes = [max(8, replica)] * (trainers + config.rollout.replicas + len(reward_models(config)))
    if config.cluster.colocate and trainers and config.rollout.replicas:  # no GPU is left over for a reward model
        total = max(trainers, replica * config.rollout.replicas)
        per_node = max(1, 8 // replica) * replica
        sizes = [min(per_node, total - taken) for taken in range(0, total, per_node)]
    nodes = [Node(str(i), f"node {i}", cpus=1 << 20, gpus=size) for i, size in enumerate(sizes)]
    return plan(config, nodes, with_trainers)


def _choose_engine(config: Config, on_gpus: bool) -> str:
    engine, installed = config.rollout.engine, importlib.util.find_spec("vllm") is not None
    if engine == "auto":
        engine = "vllm" if installed and on_gpus else "torch"
    if engine == "torch" and (problems := list(needs_vllm(config))):
        why = "there is no GPU" if installed else "vLLM is not installed"
        raise ConfigError(*(f"{problem} (auto chose the built-in engine, because {why}.)" for problem in problems))
    return engine


def _on_cpus(config: Config, engine: str, nodes: Sequence[Node], train: list[str], rollout: list[str]) -> Placement:
    names = train + rollout
    slots = [
        ActorSlot(name, Bundle(nodes[i * min(len(nodes), len(names)) // len(names)])) for i, name in enumerate(names)
    ]
    return Placement(engine, slots[len(train) :], slots[: len(train)], config.cluster.colocate and bool(rollout))


def _on_gpus(config: Config, engine: str, nodes: Sequence[Node], train: list[str], rollout: list[str]) -> Placement:
    size = config.rollout.tensor_parallel * config.rollout.pipeline_parallel if rollout else 1
    total = sum(node.gpus for node in nodes)
    colocated = bool(train) and (config.cluster.colocate or total == 1)
    if size > (most := max(node.gpus for node in nodes)):
        raise ConfigError(
            f"rollout.tensor_parallel x rollout.pipeline_parallel is {size}, but a replica stays on one node and the "
            f"largest has {most} GPUs. Lower one of them."
        )
    if colocated and engine == "vllm" and config.algorithm.max_staleness:
        raise ConfigError(
            "algorithm.max_staleness: on a single GPU vLLM sleeps while the trainer works, so it cannot run ahead. "
            "Set max_staleness: 0, or rollout.engine: torch."
        )
    free = Counter({node: node.gpus for node in nodes})

    def reserve(count: int) -> Bundle | None:
        node = next((node for node in nodes if free[node] >= count), None)
        free.subtract({node: count} if node else {})
        return Bundle(node, count) if node else None

    def too_few() -> ConfigError:
        available = " + ".join(str(node.gpus) for node in nodes)
        if not rollout:
            return ConfigError(
                f"train.replicas ({len(train)}) needs {len(train)} GPUs, but the nodes have {available}. Lower it."
            )
        fix = "Lower rollout.replicas." if colocated else "Lower the replicas, or set cluster.colocate: true."
        return ConfigError(
            f"train.replicas ({len(train)}) needs {len(train)} GPUs and rollout.replicas ({len(rollout)}) needs "
            f"{len(rollout)} x {size}, but the nodes have {available}. {fix}"
        )

    train_slots = [ActorSlot(name, bundle, [0]) for name in train if not colocated and (bundle := reserve(1))]
    bundles = [bundle for _ in rollout if (bundle := reserve(size))]
    may_double_up = engine == "torch" and (colocated or total == 1)  # vLLM sizes its cache as if it were alone
    if len(bundles) < len(rollout) and not may_double_up:
        raise too_few()
    if not colocated and len(train_slots) < len(train):
        raise too_few()
    if colocated:
        places = [(bundle, gpu) for bundle in bundles for gpu in range(size)]
        places += [(bundle, 0) for _ in train[len(places) :] if (bundle := reserve(1))]
        places.sort(key=lambda place: nodes.index(place[0].node))
        spread = [places[i * min(len(places), len(train)) // len(train)] for i in range(len(train))]
        train_slots = [ActorSlot(name, bundle, [gpu]) for name, (bundle, gpu) in zip(train, spread)]
    rollout_slots = [ActorSlot(name, bundles[i % len(bundles)], list(range(size))) for i, name in enumerate(rollout)]
    return Placement(engine, rollout_slots, train_slots, colocated and bool(rollout))


def _place_reward_models(config: Config, placement: Placement, nodes: Sequence[Node], gpus: int) -> None:
    """Each takes a GPU that is left over. Where the two sides share GPUs and none is left, it shares one too."""
    for count, (index, args) in enumerate(reward_models(config).items()):
        name = f"reward-{index}"
        last = placement.rollout[-1 - count % len(placement.rollout)].bundle
        free = (node for node in nodes if node.gpus > sum(b.gpus for b in placement.bundles if b.node == node))
        if not gpus or args.get("device") == "cpu":
            placement.reward[index] = ActorSlot(name, Bundle(last.node))
        elif node := next(free, None):
            placement.reward[index] = ActorSlot(name, Bundle(node, 1), [0])
        elif placement.colocated:
            placement.reward[index] = ActorSlot(name, last, [0])
        else:
            key = list(rewards_by_key(config))[index]
            raise ConfigError(
                f"{key}: the reward model needs a GPU, and all {gpus} are taken. Lower the replicas, or set "
                f"cluster.colocate: true or {key}.args.device: cpu."
            )


def overlaps(config: Config, placement: Placement) -> bool:
    """Whether the trainers start on a batch while it is sampled. By default they do if their GPUs would stand idle."""
    on_gpus = any(slot.gpus for slot in placement.train)
    if on_gpus and placement.colocated:
        return False
    if config.train.overlap is not None:
        return config.train.overlap
    algorithm = config.algorithm.resolved()
    parts = algorithm.advantage, algorithm.normalizer, algorithm.kl_estimator
    is_built_in = all(isinstance(part, str) and ":" not in part for part in parts)  # a user's own may count its calls
    return on_gpus and is_built_in and config.train.backend == "torch" and not algorithm.max_staleness


def _share_cpus(config: Config, placement: Placement) -> None:
    """On-policy the two sides take turns, so each may use all of a node's cores. Otherwise they split them."""
    ranks = config.rollout.tensor_parallel * config.rollout.pipeline_parallel
    everyone = placement.slots
    wanted = config.cluster.cpus_per_actor
    models = list(placement.reward.values())  # these work while the replicas do
    for side, processes in ((placement.train, 1), (placement.rollout, ranks), (models, 1)):
        together = side if side is placement.train else placement.rollout + models
        sharing = Counter(slot.bundle.node for slot in (everyone if config.algorithm.max_staleness else together))
        for slot in side:
            cores = wanted or slot.bundle.node.cpus / sharing[slot.bundle.node]
            slot.threads = max(1, min(int(cores / processes), 8 if slot.gpus else 1024))
            slot.bundle.cpus += wanted or 0
    for node, count in Counter(slot.bundle.node for slot in everyone).items():
        if wanted and count * wanted > node.cpus:
            raise ConfigError(
                f"cluster.cpus_per_actor: {count} actors x {wanted:g} CPUs are needed on {node.host}, which has "
                f"{node.cpus:g}. Lower it, or set it to null so that actors share the cores."
            )
