"""What to say about an unknown key. Other trainers' keys are matched by meaning, and only then any key by spelling."""

from collections.abc import Collection, Iterator
from typing import Any

from baton.config.tasks import OWN_SECTIONS
from baton.errors import nearest

_OTHER_SAMPLERS = {"min_p", "repetition_penalty"}
_MAX_LISTED = 12
# The sections whose entries have the user's own names or are in a list, and where any other key of an entry belongs.
_ENTRIES = {
    "tasks": " Other sections go at the top level, for all tasks.",
    "data.eval": "",
    "rewards": " The function's own arguments go under args.",
    "loggers": " The logger's own arguments go under args.",
}

# Baton's key, and the names that TRL, PEFT, verl and NeMo-RL give it. A name matches the end of a dotted key.
RENAMED = {
    "output_dir": "default_local_dir log_dir",
    "seed": "data_seed",
    "model.name": "model_name model_name_or_path pretrained_model_name_or_path model.path",
    "model.revision": "model_revision",
    "model.dtype": "bf16 torch_dtype precision",
    "model.max_context": "max_length max_seq_len max_seq_length max_model_len max_total_sequence_length",
    "model.chat_template": "chat_template_path custom_chat_template",
    "teacher.name": "teacher_model teacher_model_name_or_path teacher.model_name",
    "reference.name": "ref_model reference_model ref_model_name_or_path ref.model.path",
    "data.train": "dataset dataset_name train_dataset train_files train_data_path",
    "data.eval": "eval_dataset val_files val_data_path",
    "data.subset": "dataset_config",
    "data.train_split": "dataset_train_split",
    "data.eval_split": "dataset_test_split",
    "data.prompt_column": "prompt_key input_key",
    "data.completion_column": "response_key output_key",
    "data.shuffle": "shuffle_dataset",
    "data.long_prompts": "filter_overlong_prompts",
    "rewards": "reward reward_funcs custom_reward_function",
    "rewards.weight": "reward_weights",
    "rewards.args": "reward_kwargs",
    "rollout.engine": "use_vllm rollout.name generation.backend",
    "rollout.generations_per_prompt": "num_generations num_generations_per_prompt group_size rollout.n",
    "rollout.max_new_tokens": "max_completion_length max_response_length max_gen_len max_tokens",
    "rollout.top_p": "top_p",
    "rollout.top_k": "top_k",
    "rollout.stop": "stop_strings stop_sequences",
    "rollout.tensor_parallel": "vllm_tensor_parallel_size tensor_model_parallel_size tensor_parallel_size",
    "rollout.max_turns": "max_tool_calling_iterations max_assistant_turns max_rollout_turns",
    "rollout.environment": "environment_factory",
    "train.steps": "max_steps max_num_steps total_training_steps",
    "train.passes": "num_train_epochs num_epochs total_epochs max_num_epochs epochs",
    "train.prompts_per_step": "batch_size train_batch_size generation_batch_size num_prompts_per_step",
    "train.optimizer": "optim optimizer.name",
    "train.lr": "learning_rate lr",
    "train.betas": "adam_beta1 adam_beta2 beta1 beta2 betas",
    "train.eps": "adam_epsilon train.epsilon eps",
    "train.schedule": "lr_scheduler lr_scheduler_type scheduler warmup_style",
    "train.warmup_steps": "warmup_ratio lr_warmup_steps lr_warmup_steps_ratio",
    "train.max_grad_norm": "grad_clip clip_grad gradient_clipping",
    "train.max_tokens_per_microbatch": (
        "per_device_train_batch_size ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu train_micro_batch_size"
    ),
    "train.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "algorithm.name": "loss_type adv_estimator",
    "algorithm.advantage": "scale_rewards norm_adv_by_std_in_grpo normalize_rewards use_leave_one_out_baseline",
    "algorithm.normalizer": "loss_agg_mode token_level_loss",
    "algorithm.clip_low": "epsilon clip_ratio clip_ratio_low cliprange ratio_clip_min",
    "algorithm.clip_high": "epsilon_high clip_ratio_high ratio_clip_max",
    "algorithm.minibatches": "steps_per_generation num_mini_batches ppo_mini_batch_size train_global_batch_size",
    "algorithm.epochs": "num_iterations ppo_epochs num_ppo_epochs",
    "algorithm.kl_coef": "beta kl_loss_coef use_kl_loss reference_policy_kl_penalty",
    "algorithm.kl_estimator": "kl_loss_type kl_penalty",
    "algorithm.kl_in": "use_kl_in_reward",
    "algorithm.entropy_coef": "entropy_coeff",
    "algorithm.mask_truncated": "mask_truncated_completions overlong_filtering",
    "algorithm.max_staleness": "max_trajectory_age_steps max_async_step",
    "lora.rank": "use_peft peft_config lora_r lora_rank lora.r lora.dim",
    "lora.alpha": "lora_alpha",
    "lora.targets": "target_modules lora_target_modules",
    "lora.adapter": "lora_adapter_path adapter_path",
    "eval.every": "eval_steps eval_strategy test_freq val_period",
    "eval.generations": "num_generations_eval val_kwargs.n",
    "eval.top_p": "val_kwargs.top_p",
    "eval.top_k": "val_kwargs.top_k",
    "eval.max_rows": "max_val_samples val_max_samples",
    "checkpoint.every": "save_steps save_strategy save_freq save_period save_interval",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep keep_top_k",
    "checkpoint.dir": "checkpoint_dir save_folder",
    "loggers": "report_to logger wandb wandb_enabled tensorboard_enabled",
    "mlflow.experiment": "project project_name",
    "mlflow.run_name": "experiment_name",
}
# For where the value does not carry over as it is, or where a neighbouring key may be the one that was meant.
_NOTES = {
    "rollout.top_k": "To keep every token, leave it out or write null.",
    "train.passes": "It counts passes over the data. Updates repeated on one batch, as in PPO, are algorithm.epochs.",
    "train.prompts_per_step": "It counts prompts, not completions.",
    "train.betas": "It takes both rates, as in [0.9, 0.999].",
    "train.warmup_steps": "It counts steps, and is not a ratio.",
    "train.max_tokens_per_microbatch": "It counts tokens, and does not change the update.",
    "algorithm.minibatches": "It is the number of updates that a step's batch is split into.",
    "lora.rank": "Setting it turns LoRA on.",
}
# Advice, and the keys that get it because Baton has no counterpart.
_WITHOUT_COUNTERPART = {
    "Every run is logged to MLflow and to metrics.jsonl. See mlflow.tracking_uri.": "mlflow_enabled",
    "Metrics are logged at every step.": "logging_steps logging_strategy",
    "Gradients are accumulated as needed. train.prompts_per_step is the batch size, and "
    "train.max_tokens_per_microbatch limits memory.": "gradient_accumulation_steps",
    "Running again with the same output_dir resumes. To start a new run from a checkpoint, name it in model.name.": (
        "resume resume_from_checkpoint resume_mode resume_from_path autoresume"
    ),
    "Prompts are never cut. See model.max_context and data.long_prompts.": "max_prompt_length truncation",
    "The nodes come from the launcher. Set train.replicas and rollout.replicas.": (
        "nnodes num_nodes n_gpus_per_node gpus_per_node num_processes"
    ),
    "The model is sharded over train.replicas with FSDP2.": "deepspeed fsdp_config",
    "Sequences are packed whenever the model allows it.": "packing padding_free use_remove_padding sequence_packing",
    "Dropout is always off, so that the trainer and the sampler agree.": "lora_dropout disable_dropout dropout",
    "Pass it to vLLM as rollout.engine_args.gpu_memory_utilization.": (
        "gpu_memory_utilization vllm_gpu_memory_utilization"
    ),
    "Baton uploads nothing. The model is in output_dir/model, and checkpoint.export_dir gets a copy.": (
        "push_to_hub hub_model_id"
    ),
}

_KEY_BY_NAME = {name: key for key, names in RENAMED.items() for name in names.split()}
_ADVICE_BY_NAME = {name: advice for advice, names in _WITHOUT_COUNTERPART.items() for name in names.split()}


def unknown_key(name: str, value: Any, keys: Collection[str]) -> str:
    """The problem with the dotted key `name`, which is not among Baton's `keys`."""
    parent, _, leaf = name.rpartition(".")
    if leaf in _OTHER_SAMPLERS:
        return "not supported. The sampler and the trainer share rollout.temperature, rollout.top_p and rollout.top_k."
    if parent in _ENTRIES:
        return f"unknown key.{_in_entry(parent, leaf, value, keys)}"
    if advice := _look_up(name, _ADVICE_BY_NAME):
        return f"unknown key. {advice}"
    if found := list(_translations(name, value, keys)):
        more = ", and more" if len(found) > _MAX_LISTED else ""
        return f"unknown section. In Baton, {', '.join(found[:_MAX_LISTED])}{more}."
    if key := _look_up(name, _KEY_BY_NAME):
        return f"unknown key. Did you mean '{key}'? {_NOTES.get(key, '')}".rstrip()
    siblings = [key for key in keys if key.rpartition(".")[0] == parent]
    elsewhere = [key for key in keys if key.rpartition(".")[2] == leaf]
    return "unknown key." + (nearest(name, elsewhere, 0) or nearest(name, siblings, 0))


def _in_entry(section: str, leaf: str, value: Any, keys: Collection[str]) -> str:
    """A suggestion is a key as it is written inside the entry."""
    own = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == section]
    renamed = _KEY_BY_NAME.get(leaf, "")
    if section == "tasks" and not (leaf in keys and isinstance(value, dict)):
        for key in (renamed, *(key for key in keys if key.rpartition(".")[2] == leaf)):
            if key.partition(".")[0] in OWN_SECTIONS:
                return f" Did you mean '{key}', under the task?"
    meant = renamed.removeprefix(f"{section}.")
    return f"{nearest(meant if meant in own else leaf, own)} It takes {', '.join(own)}.{_ENTRIES[section]}"


def _look_up(name: str, table: dict[str, str]) -> str | None:
    """The entry for the longest ending of a dotted name."""
    parts = name.split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    return next((table[ending] for ending in endings if ending in table), None)


def _translations(section: str, tree: Any, keys: Collection[str]) -> Iterator[str]:
    """For a section of another trainer's config: Baton's names for the keys in it. A misspelt section gets none."""
    if not isinstance(tree, dict) or nearest(section, keys, cutoff=0.9):
        return
    for leaf, value in tree.items():
        name = f"{section}.{leaf}"
        if isinstance(value, dict):
            yield from _translations(name, value, ())
        elif key := _look_up(name, _KEY_BY_NAME):
            yield f"{name} is {key}"
