"""What a model's config and tokenizer say about a run, without loading its weights."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.util
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file, find_adapter_config_file

from baton.actors.train import lora
from baton.actors.train.parallel.sharding import layers
from baton.algorithms.parts import Algorithm
from baton.config.schema import Config
from baton.controller.cluster.placement import Placement
from baton.errors import ConfigError, nearest, one_line
from baton.models.chat import ChatFormat
from baton.models.pretrained import load_whole, some_of

# vLLM arguments that the run's own keys decide, or that would change the distribution it samples from.
_RESERVED_ENGINE_ARGS = {
    "model": "model.name",
    "dtype": "model.dtype",
    "trust_remote_code": "model.trust_remote_code",
    "max_model_len": "model.max_context",
    "tensor_parallel_size": "rollout.tensor_parallel",
    "pipeline_parallel_size": "rollout.pipeline_parallel",
    "data_parallel_size": "rollout.replicas",
    **dict.fromkeys(("logprobs_mode", "generation_config", "override_generation_config"), "rollout.temperature"),
    **dict.fromkeys(("distributed_executor_backend", "worker_extension_cls", "weight_transfer_config"), ""),
    "skip_tokenizer_init": "",
}


def open_model(config: Config) -> ChatFormat:
    name, template = config.model.name, config.model.chat_template
    if template and not Path(template).is_file():
        raise ConfigError(f"model.chat_template: there is no file {Path(template).absolute()}.")
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise ConfigError(f"model.name: there is no folder {Path(name).absolute()}.")
    if adapter := _adapter_config(config):
        base = json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path")
        raise ConfigError(
            f"model.name: {name} is a LoRA adapter for {base}, not a whole model. Merge the two with peft's "
            "merge_and_unload(), save that with the tokenizer, and name its folder. A Baton run's model/ is merged."
        )
    try:
        return ChatFormat(config.model, config.data.chat_template_kwargs)
    except Exception as error:  # the hub, transformers and tokenizers each have their own
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"model.name: {name} runs code of its own. Read it, then set model.trust_remote_code: true."
            ) from None
        raise ConfigError(f"model.name: cannot read the config and tokenizer of '{name}'. {one_line(error)}") from None


def _adapter_config(config: Config) -> str | None:
    with suppress(OSError, ValueError):  # a name that cannot be read is reported with its config
        return find_adapter_config_file(config.model.name, revision=config.model.revision)
    return None


def check_files(config: Config, chat: ChatFormat) -> list[str]:
    """Whether the tokenizer, the template's settings and the weights fit the model. Returns warnings."""
    return [*_check_tokenizer(chat), *_check_template(config, chat), *_check_weights(config)]


def _check_template(config: Config, chat: ChatFormat) -> list[str]:
    warnings = []
    if config.model.chat_template and not chat.has_template:
        warnings.append("Warning: model.chat_template: the file is empty, so the model is shown plain text.")
    for name, value in config.data.chat_template_kwargs.items():
        key = f"data.chat_template_kwargs.{name}"
        if name not in str(chat.tokenizer.chat_template):
            warnings.append(f"Warning: {key}: the chat template does not use it.")
        elif isinstance(value, str) and value.lower() in ("no", "off", "false") and _counts_as_true(chat, name):
            raise ConfigError(f"{key}: the template takes the text '{value}' for true. Write false, without quotes.")
    return warnings


def _counts_as_true(chat: ChatFormat, name: str) -> bool:
    question: list[Any] = [{"role": "user", "content": "Hello"}]
    with suppress(Exception):  # templates raise whatever they like, and each row's rendering reports it
        when_true, when_false = (chat.render(question, None, reply=True, **{name: value}) for value in (True, False))
        return chat.render(question) == when_true != when_false
    return False


def _check_weights(config: Config) -> list[str]:
    """Matches the names and shapes in a folder's files with the model's, without loading them. Returns warnings.

    A hub model is matched when the workers have downloaded it.
    """
    if not Path(config.model.name).is_dir():
        return []
    name, options = config.model.name, config.model.hub_options
    try:
        _, unused = load_whole(AutoModelForCausalLM, name, "model.name", device_map="meta", **options)
    except ConfigError:
        raise
    except Exception as error:  # safetensors, torch and transformers each have their own
        raise ConfigError(f"model.name: cannot read the weights in {name}. {one_line(error)}") from None
    if not unused:
        return []
    return [f"Warning: model.name: the model has no use for {some_of(unused)}, which will not be in the export."]


def _check_tokenizer(chat: ChatFormat) -> list[str]:
    """Refuses a tokenizer that cannot be the model's, and returns a warning if it is unlikely to be."""
    tokenizer, rows = chat.tokenizer, chat.model_config.vocab_size
    advice = "Put the model's own tokenizer files beside it"
    if not chat.decode(chat.encode("The answer is 7."), special=False).strip():
        raise ConfigError(f"model.name: the tokenizer cannot spell plain text. {advice}.")
    ordinary = set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder)
    if max([*ordinary, *chat.stop_ids], default=0) >= rows:
        raise ConfigError(
            f"model.name: the tokenizer has {len(tokenizer):,} tokens, but the model has embeddings for {rows:,}. "
            f"{advice}, or call resize_token_embeddings and save it again."
        )
    if len(tokenizer) < 0.9 * rows:  # embeddings are often padded, but not by this much
        return [
            f"Warning: model.name: the model has {rows:,} embeddings, but its tokenizer only {len(tokenizer):,} "
            "tokens. Check that the two belong together."
        ]
    return []


def misfits(config: Config, chat: ChatFormat) -> Iterator[str]:
    model, rollout, folder = chat.model_config, config.rollout, Path(config.model.name)
    if model.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.model.trust_remote_code:
        yield f"model.name: a '{model.model_type}' model is not a causal language model."
    if folder.is_dir() and not _weight_files(folder):
        yield f"model.name: {folder} has no weights (.safetensors or .bin files)."
    if getattr(model, "quantization_config", None):
        yield "model.name: a quantised model cannot be trained. Use its float version."
    if chat.model_limit and chat.max_context > chat.model_limit:
        yield f"model.max_context: {chat.max_context} is more than the model's own limit, {chat.model_limit}."
    if config.data.chat_template_kwargs and not chat.has_template:
        yield "data.chat_template_kwargs: the tokenizer has no chat template. Set model.chat_template."
    heads, split = getattr(model, "num_attention_heads", 1), rollout.tensor_parallel
    kv_heads = getattr(model, "num_key_value_heads", None) or heads
    fits = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if split not in fits:
        yield (
            f"rollout.tensor_parallel: {heads} heads ({kv_heads} for keys) cannot be split {split} ways. "
            f"Use one of {fits}."
        )
    if rollout.pipeline_parallel > (depth := getattr(model, "num_hidden_layers", 1)):
        yield f"rollout.pipeline_parallel: the model has only {depth} layers. Use at most that many stages."


def check_vllm(config: Config) -> None:
    problems = [
        f"rollout.engine_args.{name}: Baton sets this itself." + (f" Use {key}." if key else "")
        for name, key in _RESERVED_ENGINE_ARGS.items()
        if name in config.rollout.engine_args
    ]
    if importlib.util.find_spec("vllm") is None:
        problems.append(
            "rollout.engine: vLLM is not installed. Install the `vllm` extra, or set rollout.engine: torch."
        )
    elif config.rollout.engine_args:
        from vllm import AsyncEngineArgs

        known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        unknown = [name for name in config.rollout.engine_args if name not in known]
        problems += [
            f"rollout.engine_args.{name}: vLLM has no such argument.{nearest(name, known)}" for name in unknown
        ]
    if problems:
        raise ConfigError(*problems)


def fingerprint(config: Config) -> str:
    """A hub model's name and config; a folder's config and samples of its weights, wherever it has been moved."""
    folder = Path(config.model.name)
    settings = json.loads(
        Path(cached_file(config.model.name, "config.json", revision=config.model.revision)).read_bytes()
    )
    settings.pop("transformers_version", None)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    if not folder.is_dir():
        digest.update("@".join(filter(None, [config.model.name, config.model.revision])).encode())
    for path in _weight_files(folder):
        with path.open("rb") as file:
            for part in range(16):
                file.seek(path.stat().st_size * part // 16)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _skeleton(config: Config, chat: ChatFormat) -> Any:
    """The model without its weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(chat.model_config, trust_remote_code=config.model.trust_remote_code)


def adapter_parameters(config: Config, chat: ChatFormat) -> int:
    """How many LoRA trains. Refuses a target that the model lacks."""
    if not config.lora.rank:
        return 0
    model = _skeleton(config, chat)
    adapted = lora.target_names(model, layers(model), config.lora.targets)
    return config.lora.rank * sum(sum(model.get_submodule(name).weight.shape) for name in adapted)


def memory_estimate(config: Config, chat: ChatFormat, placement: Placement) -> list[str]:
    """A line for each side."""
    model = _skeleton(config, chat)
    count, sizes, on_gpu = model.num_parameters(), Counter(chat.model_config.to_dict()), bool(placement.slots[0].gpus)
    width = 2 if config.model.dtype == "bfloat16" or (config.model.dtype == "auto" and on_gpu) else 4
    trained = 8 + 8 * (config.train.optimizer == "adamw")  # bytes for each parameter that learns
    state = 4 * count + trained * adapter_parameters(config, chat) if config.lora.rank else trained * count
    state *= 2 if Algorithm(config).needs_values else 1
    state += 4 * count * (config.algorithm.needs_reference and not config.lora.rank)
    hidden, depth = getattr(chat.model_config, "hidden_size", 0), getattr(chat.model_config, "num_hidden_layers", 0)
    per_layer = (14 * hidden + 4 * (sizes["intermediate_size"] or 4 * hidden)) * width
    per_token = depth * hidden * width + per_layer if config.train.activation_checkpointing else depth * per_layer
    ranks = config.rollout.tensor_parallel * config.rollout.pipeline_parallel
    return [
        f"Each train rank: {state / config.train.replicas / 2**30:.1f} GiB of weights, gradients and optimizer state "
        f"({count / 1e6:,.0f}M parameters), and about "
        f"{per_token * config.train.max_tokens_per_microbatch / 2**30:.1f} GiB for a full micro-batch.",
        f"Each rollout device: {count * width / ranks / 2**30:.1f} GiB of weights, and its cache.",
    ]
