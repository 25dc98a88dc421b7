"""Every config key, with its type, default and meaning. docs/config.md is generated from this file and
the sections that it imports.

The sections are plain dataclasses that pydantic validates in load.py, so engines and backends run without pydantic.
"""

from dataclasses import MISSING, dataclass, replace
from typing import Any, Literal

from baton.config.algorithm import AlgorithmConfig
from baton.config.data import EvalSetConfig, SamplerConfig
from baton.config.health import HealthConfig
from baton.config.keys import key
from baton.config.loggers import LoggerConfig
from baton.config.mcp import McpServerConfig
from baton.config.python_tool import PythonToolConfig
from baton.types import Code

DEFAULT_MICROBATCH_TOKENS = 4096  # where there is no GPU to plan for
INTERACTIVE = "interactive"  # train.step in a `baton.Session`, whose user calls the verbs directly
ToolParser = Literal[
    "builtin",
    "tokenizer",
    "hermes",
    "xml",
    "llama3",
    "harmony",
    "glm",
    "gemma4",
    "deepseek_v3",
    "deepseek_v31",
    "mistral",
    "mistral_list",
    "lfm2",
    "olmo3",
    "phi4",
    "granite",
]


@dataclass(kw_only=True)
class ModelConfig:
    name: str = key(MISSING, "A hub name or a folder.", min_length=1)
    revision: str | None = key(None, "A hub model's branch, tag or commit; null is `main`.", min_length=1)
    dtype: Literal["auto", "float32", "bfloat16"] = key(
        "auto", "What both sides compute in. `auto` is bfloat16 on devices with instructions for it."
    )
    max_context: int | None = key(None, "Tokens per sequence; null is the model's own limit.", ge=2)
    chat_template: str | None = key(None, "A Jinja file to use instead of the tokenizer's chat template.")
    thinking_marks: list[str] | None = key(
        None,
        "The text that opens the model's thinking and the text that closes it; null [finds them](rewards.md#thinking).",
        min_length=2,
        max_length=2,
    )
    tool_parser: ToolParser = key(
        "builtin", "The [form of tool calls](tools.md#forms-of-call); `builtin` finds the model's own."
    )
    trust_remote_code: bool = key(False, "Run code from the model's repository.")

    @property
    def hub_options(self) -> dict[str, Any]:
        """For every `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}


@dataclass(kw_only=True)
class FrozenModelConfig:
    """A second model, which only gives log-probs. It reads the policy's token ids."""

    name: str | None = key(None, "A hub name or a folder. Its vocabulary must be the policy's.", min_length=1)
    revision: str | None = key(None, "A hub model's branch, tag or commit; null is `main`.", min_length=1)
    trust_remote_code: bool = key(False, "Run code from the model's repository.")

    def like(self, policy: ModelConfig) -> ModelConfig:
        """How to load it: its own files, with the policy's other settings. With no name, it is the policy's model."""
        return replace(policy, **vars(self)) if self.name else policy


@dataclass(kw_only=True)
class DataConfig:
    train: str = key(
        MISSING,
        "A JSONL, JSON, Parquet or CSV file, a folder (also MDS), a hub data set or `reasoning-gym:NAME`.",
        min_length=1,
    )
    eval: str | dict[str, EvalSetConfig] | None = key(
        None, "Held-out rows, in any of the same forms; or [several sets](mixtures.md#several-held-out-sets) by name."
    )
    subset: str | None = key(None, "The hub data set's configuration, such as `main`.")
    eval_subset: str | None = key(None, "The same for `data.eval`; null is `subset`, if it has one of that name.")
    revision: str | None = key(None, "The hub data set's branch, tag or commit; null is `main`.", min_length=1)
    eval_revision: str | None = key(
        None, "The same for `data.eval`; null is `revision`, if the two are one data set.", min_length=1
    )
    options: dict[str, Any] = key(
        dict, "For `reasoning-gym:NAME`: `size`, `seed` and [its own](rewards.md#reasoning-gym)."
    )
    eval_options: dict[str, Any] = key(
        dict, "The same for `data.eval`. With one source, `options` but for `size` apply too."
    )
    train_split: str = key("train", "The split of `data.train`, if it has several.")
    eval_split: str = key("test", "The split of `data.eval`, if it has several.")
    prompt_column: str = key("prompt", "The column with the prompt: text, a message list or token ids.")
    prompt_template: str | None = key(None, "Text with `{column}` fields, used instead of `prompt_column`.")
    completion_column: str = key("completion", "For `sft`: the column with the reply, if the prompt does not hold it.")
    system_prompt: str | None = key(None, "Added to every prompt that has no system message.")
    chat_template_kwargs: dict[str, Any] = key(dict, "Passed to the chat template, such as `enable_thinking`.")
    long_prompts: Literal["refuse", "skip"] = key("refuse", "What happens to rows that leave no room for a reply.")
    shuffle: bool = key(True, "A new seeded order for each pass; false is file order, wrapping round at the end.")
    sampler: SamplerConfig = key(SamplerConfig, "Skips or revisits rows [by their pass rate](mixtures.md#the-sampler).")

    def by_eval_set(self) -> dict[str | None, "DataConfig"]:
        """For each held-out set, this section as if that were the only one. A set with no name is under None."""
        if not isinstance(self.eval, dict):
            return {} if self.eval is None else {None: self}
        return {name: self._with_only(held_out) for name, held_out in self.eval.items()}

    def _with_only(self, held_out: EvalSetConfig) -> "DataConfig":
        return replace(
            self,
            eval=held_out.source,
            eval_split=held_out.split or self.eval_split,
            eval_subset=held_out.subset or self.eval_subset,
            eval_revision=held_out.revision or self.eval_revision,
            eval_options=self.eval_options | held_out.options,
            prompt_column=held_out.prompt_column or self.prompt_column,
            prompt_template=held_out.prompt_template or (None if held_out.prompt_column else self.prompt_template),
        )


@dataclass(kw_only=True)
class RewardConfig:
    fn: Code = key(MISSING, "A [built-in name](rewards.md), `file.py:function` or `module:function`.")
    name: str | None = key(None, "Its name in `scores` and the metrics; null is the function's.", min_length=1)
    weight: float = key(1.0, "Its factor in the episode's reward.")
    args: dict[str, Any] = key(dict, "Fixed arguments for the function.")
    columns: dict[str, str] = key(dict, "Parameters to fill from columns of other names: `{answer: meta.solution}`.")
    factory: bool = key(False, "Call `fn` once with `args` to get the reward, as a class or `-> Callable` always is.")
    timeout: float = key(60.0, "Seconds for one call, after which its worker is killed; or for one request.", gt=0)


EnvironmentKind = Literal["turns", "tools"]


@dataclass(kw_only=True)
class RolloutConfig:
    engine: Literal["auto", "torch", "vllm"] = key("auto", "`auto` is vLLM on GPUs if it is installed.")
    replicas: int = key(1, "How many RolloutActors. A step that never samples needs none.", ge=0, le=4096)
    generations_per_prompt: int = key(8, "The size of a group.", ge=1, le=65536)
    max_new_tokens: int = key(256, "Tokens per turn.", ge=1)
    temperature: float = key(1.0, "For sampling, and for the log-probs on both sides.", gt=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    top_k: int | None = key(None, "Sample from this many of the likeliest tokens; null is all of them.", ge=1, le=1024)
    stop: list[str] = key(list, "Strings that end a reply, outside its thinking. The reply keeps them.")
    tensor_parallel: int = key(1, "vLLM only: devices that split each layer.", ge=1)
    pipeline_parallel: int = key(1, "vLLM only: stages that split the layers.", ge=1)
    engine_args: dict[str, Any] = key(dict, "vLLM's engine arguments, or `cache_gb` for the built-in engine.")
    keep_cache: bool = key(False, "Replies in flight [keep their cache](speed.md#asynchrony) when new weights arrive.")
    max_concurrent_episodes: int = key(256, "Episodes that one replica runs at once.", ge=1)
    episode_timeout: float = key(3600.0, "Seconds after which an episode ends as a failure.", gt=0)
    reward_workers: int = key(2, "Most processes per replica and task that run blocking rewards.", ge=1)
    reward_memory_gb: float | None = key(
        None, "A reward process is killed past this; null is a quarter of the node's.", gt=0
    )
    max_errors_in_a_row: int = key(64, "This many episodes in a row with an error in user code stop the run.", ge=1)
    error_reward: float | None = key(
        None, "The reward of an episode in which user code fails after the model has replied; null leaves it unscored."
    )
    max_turns: int = key(1, "Replies per episode.", ge=1)
    tools: list[Code] = key(list, "Functions that the model may call, as `file.py:function`, or the built-in `python`.")
    mcp_servers: dict[str, McpServerConfig] = key(dict, "[MCP servers](tools.md#mcp-servers) with tools, by name.")
    python: PythonToolConfig = key(PythonToolConfig, "The limits of [the built-in tool](tools.md#the-python-tool).")
    tool_timeout: float = key(60.0, "Seconds for one tool call.", gt=0)
    max_observation_tokens: int | None = key(None, "A longer tool result or observation ends its episode.", ge=1)
    environment: Code | dict[str, Code] | None = key(
        None, "`file.py:Class`; or several by name, which the column `environment` chooses from."
    )
    environment_kind: EnvironmentKind | dict[str, EnvironmentKind] | None = key(
        None, "`turns` has `step(reply)`, and `tools` offers its methods as in TRL; or one for each name. Null guesses."
    )
    agent: Code | None = key(None, "`file.py:function` that plays an episode through an OpenAI or Anthropic client.")
    agent_sampling: Literal["run", "request"] = key(
        "run", "Whose temperature, top_p and top_k an agent gets. With `request`, replies at others are not trained."
    )
    run_in: Literal["auto", "processes", "threads"] = key(
        "auto", "Where agents and environments run. `auto` is processes, unless the code needs threads."
    )
    episode_workers: int = key(1, "Processes per replica and task that agents and environments share.", ge=1)
    episode_memory_gb: float | None = key(
        None, "One of those processes is killed past this; null is a quarter of the node's.", gt=0
    )
    http: bool = key(False, "Publish the replicas' endpoints in `endpoints.json` during training.")
    http_host: str = key("127.0.0.1", "Where the endpoints listen. Any host but loopback needs an API key.")
    api_key: str | None = key(None, "The endpoints' key; generated if one is needed and none is given.", min_length=1)

    @property
    def token_budget(self) -> int:
        """The most tokens that one episode can sample."""
        return self.max_new_tokens * self.max_turns


Parts = dict[str, dict[str, Any] | None]  # a class's name, and its arguments


@dataclass(kw_only=True)
class ComposerConfig:
    algorithms: Parts = key(dict, "Each is one of Composer's class names or `file.py:Class`, with its arguments.")
    callbacks: Parts = key(dict, "The same, for callbacks.")
    schedulers: Parts = key(dict, "The same, for schedulers. Their factors multiply the learning rate.")
    fsdp: dict[str, Any] | None = key(dict, "Settings of Composer's `FSDP2Config`; null replicates with DDP instead.")


@dataclass(kw_only=True)
class TrainConfig:
    backend: Literal["torch", "composer"] = key("torch", "What makes the update.")
    replicas: int = key(1, "How many TrainActors. They shard the model between them.", ge=1, le=4096)
    shard_size: int | None = key(None, "Ranks that share one copy of the weights; null is all of them.", ge=1)
    context_parallel: int = key(1, "Ranks that share each micro-batch's tokens.", ge=1)
    step: Code | None = key(None, "[Your own step](python.md), as `file.py:function`; null is the algorithm's.")
    steps: int = key(100, "Batches to train on.", ge=1)
    passes: float | None = key(None, "Passes over `data.train`, instead of a number of `steps`.", gt=0)
    prompts_per_step: int = key(4, "Groups in a batch.", ge=1, le=1_000_000)
    optimizer: Literal["adamw", "sgd"] = key("adamw", "`sgd` has no momentum.")
    lr: float = key(1e-6, "The learning rate.", ge=0)
    betas: list[float] = key(lambda: [0.9, 0.999], "AdamW's two decay rates.", min_length=2, max_length=2)
    eps: float = key(1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = key(0.0, "Decoupled weight decay.", ge=0)
    warmup_steps: int = key(0, "Steps over which the learning rate rises to `lr`.", ge=0)
    schedule: Literal["constant", "linear", "cosine"] = key("constant", "How the learning rate falls after that.")
    max_grad_norm: float | None = key(1.0, "Null turns clipping off.", gt=0)
    max_tokens_per_microbatch: int | None = key(
        None, "Distinct tokens per pass; null is planned. A longer sequence trains alone, uncut.", ge=1
    )
    activation_checkpointing: bool | None = key(
        None, "Compute each layer again in the backward pass, to save memory; null is planned."
    )
    offload: bool | None = key(
        None, "Keep the float32 weights, the gradient and the optimizer in the host's memory; null is planned."
    )
    overlap: bool | None = key(
        None, "[Train on groups as they finish](speed.md#overlap); null does if the trainers have GPUs of their own."
    )
    composer: ComposerConfig = key(ComposerConfig, "For `backend: composer`.")

    @property
    def microbatch_tokens(self) -> int:
        return self.max_tokens_per_microbatch or DEFAULT_MICROBATCH_TOKENS


@dataclass(kw_only=True)
class LoraConfig:
    rank: int | None = key(None, "The adapters' rank; null trains every weight.", ge=1, le=4096)
    alpha: float = key(32.0, "An adapter's output is multiplied by `alpha` / `rank`.", gt=0)
    targets: list[str] | Literal["all-linear"] = key(
        list, "Linear layers to adapt, such as `q_proj`. Empty, or `all-linear`, is all of those in the blocks."
    )
    adapter: str | None = key(None, "A PEFT adapter to start from. It sets the other three keys.", min_length=1)


@dataclass(kw_only=True)
class EvalConfig:
    every: int | None = key(None, "Steps between evaluations. There is always one before and one after.", ge=1)
    generations: int = key(1, "Samples per held-out row.", ge=1, le=65536)
    temperature: float | None = key(None, "0 is greedy; null is `rollout.temperature`.", ge=0)
    top_p: float | None = key(None, "1 keeps every token; null is `rollout.top_p`.", gt=0, le=1)
    top_k: int | None = key(None, "0 keeps every token; null is `rollout.top_k`.", ge=0)
    stop: list[str] | None = key(None, "Null is `rollout.stop`.")
    max_rows: int | None = key(None, "Use only the first rows.", ge=1)
    pass_reward: float = key(1.0, "For pass@k and `data.sampler`, an episode passes if its reward is at least this.")

    def passes(self, reward: float) -> bool:
        return reward >= self.pass_reward - 1e-9  # weights of 0.7, 0.2 and 0.1 add up to just under 1


@dataclass(kw_only=True)
class CheckpointConfig:
    every: int | None = key(50, "Steps between checkpoints; the last step is saved too. Null saves none.", ge=1)
    keep: int = key(2, "How many stay.", ge=1)
    keep_highest: str | None = key(
        None, "The checkpoint with the highest value of this metric stays too, as in `eval/reward/mean`.", min_length=1
    )
    keep_lowest: str | None = key(None, "The same for a metric in which lower is better: `eval/loss`.", min_length=1)
    dir: str | None = key(None, "A folder or fsspec URL that every node reaches; null is `output_dir/checkpoints`.")
    export_dir: str | None = key(None, "A folder or fsspec URL that gets a copy of the final model, as `model-STEP`.")


@dataclass(kw_only=True)
class EpisodesConfig:
    every: int | None = key(1, "Steps between episode files; null writes none.", ge=1)
    keep: int | None = key(100, "How many files stay; null keeps all.", ge=1)


@dataclass(kw_only=True)
class MlflowConfig:
    tracking_uri: str | None = key(None, "Null is `MLFLOW_TRACKING_URI`, else SQLite beside `output_dir`.")
    experiment: str = key("baton", "On Databricks, a workspace path such as `/Users/me/baton`.", min_length=1)
    run_name: str | None = key(None, "Null is the last part of `output_dir`.")
    traces: int = key(2, "Multi-turn episodes to log as traces, on about 20 steps of a run.", ge=0, le=64)


@dataclass(kw_only=True)
class ClusterConfig:
    device: Literal["auto", "cpu", "cuda"] = key("auto", "`auto` uses GPUs if the cluster has any.")
    colocate: bool = key(False, "Both sides share GPUs. They always do if there is only one.")
    cpus_per_actor: float | None = key(None, "CPUs to reserve in Ray for each actor; null shares them all.", gt=0)
    interface: str | None = key(None, "The network interface between nodes; null is the one that reaches the first.")
    port: int | None = key(None, "Where the nodes meet, on the first; null is `MASTER_PORT` + 1.", ge=1, le=65535)
    files: list[str] = key(list, "Files and folders that the user's code reads, to be sent to other nodes.")
    start_timeout: float = key(1800.0, "Seconds for a worker to download, load and compile.", gt=0)
    join_timeout: float = key(600.0, "Seconds to wait for nodes to join and for resources to come free.", gt=0)
    stuck_timeout: float = key(600.0, "Seconds without progress after which a worker is replaced.", gt=0)
    max_restarts: int = key(10, "Worker failures to heal before the run stops.", ge=0)


@dataclass(kw_only=True)
class TaskConfig:
    """One task of a mixture. Its sections hold only the keys that it gives, and `Config.of_task` fills in the rest."""

    weight: float | dict[int, float] = key(1.0, "Its share of the draws, or [weights by step](mixtures.md#weights).")
    data: dict[str, Any] = key(dict, "Its `train` and `eval`, and any other keys of `data` in which it differs.")
    rewards: list[RewardConfig] = key(list, "The functions that score its episodes.")
    rollout: dict[str, Any] = key(dict, "The keys of `rollout` in which it differs, such as `tools` or `max_turns`.")
    eval: dict[str, Any] = key(dict, "The keys of `eval` in which it differs.")


@dataclass(kw_only=True)
class Config:
    output_dir: str = key("runs/baton", "The run folder. Running again with the same one resumes.", min_length=1)
    seed: int = key(0, "Decides the data order and every sample.", ge=0, lt=2**63)
    model: ModelConfig = key(MISSING, "The model to train.")
    teacher: FrozenModelConfig = key(FrozenModelConfig, "The model to [distil](algorithms.md#distillation).")
    reference: FrozenModelConfig = key(FrozenModelConfig, "The KL reference; with no name it is the starting model.")
    data: DataConfig = key(MISSING, "The prompts.")
    rewards: list[RewardConfig] = key(list, "The functions that score an episode.")
    tasks: dict[str, TaskConfig] = key(dict, "A [mixture](mixtures.md), by name, in place of `data` and `rewards`.")
    rollout: RolloutConfig = key(RolloutConfig, "How episodes are sampled.")
    train: TrainConfig = key(TrainConfig, "How the update is made.")
    algorithm: AlgorithmConfig = key(
        AlgorithmConfig, "What is optimised. Null takes the [preset's](algorithms.md) value."
    )
    lora: LoraConfig = key(LoraConfig, "Training adapters instead of the whole model.")
    eval: EvalConfig = key(EvalConfig, "How `data.eval` is scored.")
    checkpoint: CheckpointConfig = key(CheckpointConfig, "Resumable state.")
    health: HealthConfig = key(HealthConfig, "What a run does when it collapses.")
    episodes: EpisodesConfig = key(EpisodesConfig, "Which steps' episodes are written.")
    mlflow: MlflowConfig = key(MlflowConfig, "Where the run is tracked.")
    loggers: list[LoggerConfig] = key(list, "Where else the metrics go: `wandb`, `tensorboard` or `file.py:Class`.")
    cluster: ClusterConfig = key(ClusterConfig, "Devices, time limits and healing.")
    env: dict[str, str] = key(dict, "Variables for every worker process.")

    def of_task(self, name: str | None) -> "Config":
        """An ordinary config, with no `tasks`, in which this task is the only one. None gives the config itself."""
        if name is None:
            return self
        task = self.tasks[name]
        return replace(
            self,
            tasks={},
            data=replace(self.data, **task.data),
            rewards=task.rewards,
            rollout=replace(self.rollout, **task.rollout),
            eval=replace(self.eval, **task.eval),
        )

    def by_task(self) -> dict[str | None, "Config"]:
        """`of_task` for each. A config without `tasks` has one task, whose name is None."""
        return {name: self.of_task(name) for name in self.tasks} or {None: self}

    @property
    def has_held_out_rows(self) -> bool:
        return any(view.data.eval is not None for view in self.by_task().values())

    @property
    def longest_rollout(self) -> RolloutConfig:
        """That of the task whose episodes can sample the most tokens."""
        return max((view.rollout for view in self.by_task().values()), key=lambda rollout: rollout.token_budget)
