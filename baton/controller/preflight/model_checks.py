"""What a model's config and tokenizer say about a run, without loading its weights."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_adapter_config_file

from baton.actors.train import lora
from baton.actors.train.adapter_layout import AdapterLayout
from baton.config.schema import Config, ModelConfig
from baton.errors import ConfigError, nearest, one_line
from baton.models.fingerprint import weight_files
from baton.models.loading import load_language_model, without_weights
from baton.models.pretrained import some_of
from baton.models.stored.model import StoredModel
from baton.models.stored.quantised import EXPANDABLE
from baton.models.text.chat import ChatFormat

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
    **dict.fromkeys(("skip_tokenizer_init", "return_sampling_mask"), ""),
}


def checkpoint_step(name: str) -> int | None:
    """The step, if a model's name is the path of a checkpoint such as `RUN/checkpoints/step-000010`."""
    path = Path(name)
    found = re.fullmatch(r"step-(\d+)", path.name)
    if not found or (path / "config.json").exists() or (path / "adapter_config.json").exists():
        return None
    is_checkpoint = path.parent.name == "checkpoints" or (path / "commit.json").exists()
    return int(found[1]) if is_checkpoint else None


def is_adapter(name: str, revision: str | None) -> bool:
    with suppress(OSError, ValueError):  # a name that cannot be read is reported when it is opened as a model
        return find_adapter_config_file(name, revision=revision) is not None
    return False


def open_model(config: Config) -> ChatFormat:
    """The policy's config and tokenizer. A checkpoint or an adapter must have been resolved by a StartingPoint."""
    template = config.model.chat_template
    if template and not Path(template).is_file():
        raise ConfigError(f"model.chat_template: there is no file {Path(template).absolute()}.")
    return _open("model", config.model, config.data.chat_template_kwargs)


def _open(section: str, model: ModelConfig, template_kwargs: dict[str, Any] | None = None) -> ChatFormat:
    key, name = f"{section}.name", model.name
    if checkpoint_step(name) is not None:
        raise ConfigError(f"{key}: {name} is a checkpoint. Make a model of it with `baton export`, and name that.")
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise ConfigError(f"{key}: there is no folder {Path(name).absolute()}.")
    if os.path.isfile(f"{name}/run.json") and not os.path.isfile(f"{name}/config.json"):
        raise ConfigError(f"{key}: {name} is a run's folder. Name its model/, or one of its checkpoints/step-NNNNNN.")
    if is_adapter(name, model.revision):
        raise ConfigError(
            f"{key}: {name} is a PEFT adapter, and a whole model is needed here. Merge it into its base model with "
            "peft's merge_and_unload(), save that with the tokenizer, and name its folder."
        )
    try:
        return ChatFormat(model, template_kwargs)
    except Exception as error:  # the hub, transformers and tokenizers each raise their own types
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"{key}: {name} runs code of its own. Read it, then set {section}.trust_remote_code: true."
            ) from None
        raise ConfigError(f"{key}: cannot read the config and tokenizer of '{name}'. {one_line(error)}") from None


def check_files(config: Config, chat: ChatFormat) -> list[str]:
    """Checks that the tokenizer, template settings, weights, teacher and reference fit the model. Returns warnings."""
    warnings = [*_check_tokenizer(chat), *_check_template(config, chat)]
    if unused := _check_weights("model.name", config.model):
        warnings.append(
            f"Warning: model.name: the model has no use for {some_of(unused)}, which the export will hold unchanged."
        )
    if quantisation := StoredModel(config.model).quantisation:
        warnings.append(
            f"model.name: its {quantisation['quant_method']} weights are expanded as they load. It is trained, "
            "sampled and exported unquantised."
        )
    problems: list[str] = []
    for section, model in frozen_models(config).items():
        try:
            _check_frozen_model(section, model, chat)
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*problems)
    return warnings


def frozen_models(config: Config) -> dict[str, ModelConfig]:
    """The teacher and the reference, by section, if they are named."""
    sections = {"teacher": config.teacher, "reference": config.reference}
    return {name: section.like(config.model) for name, section in sections.items() if section.name}


def _check_frozen_model(section: str, model: ModelConfig, policy: ChatFormat) -> None:
    """It will be given the policy's token ids, so each must mean the same to it, at any length that the run allows."""
    key, frozen = f"{section}.name", _open(section, model)
    problems = list(_unloadable(key, model, frozen))
    if difference := _vocabulary_difference(policy, frozen):
        problems.append(
            f"{key}: {model.name} has another vocabulary than the policy: {difference}. "
            "Choose a model with the same tokenizer."
        )
    elif _highest_id(policy) >= frozen.model_config.vocab_size:
        problems.append(
            f"{key}: {model.name} has only {frozen.model_config.vocab_size:,} embeddings, too few for the vocabulary."
        )
    if frozen.model_limit and frozen.model_limit < policy.max_context:
        problems.append(
            f"{key}: {model.name} reads at most {frozen.model_limit} tokens, and the policy's sequences may have "
            f"{policy.max_context}. Set model.max_context: {frozen.model_limit}."
        )
    if problems:
        raise ConfigError(*problems)
    _check_weights(key, model)


def _vocabulary_difference(policy: ChatFormat, other: ChatFormat) -> str | None:
    ours, theirs = ({id_: token for token, id_ in chat.tokenizer.get_vocab().items()} for chat in (policy, other))
    differing = [id_ for id_ in ours.keys() | theirs.keys() if ours.get(id_) != theirs.get(id_)]
    if not differing:
        return None
    first = min(differing)
    our_token, their_token = (repr(tokens[first]) if first in tokens else "unused" for tokens in (ours, theirs))
    return f"token {first} is {their_token} there and {our_token} in the policy ({len(differing):,} differ in all)"


def _highest_id(chat: ChatFormat) -> int:
    """Among the ids that any run uses. Some published tokenizers have a few added tokens beyond their embeddings."""
    ordinary = set(chat.tokenizer.get_vocab().values()) - set(chat.tokenizer.added_tokens_decoder)
    return max([*ordinary, *chat.stop_ids], default=0)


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


def _check_weights(key: str, model: ModelConfig) -> list[str]:
    """Matches the names and shapes in a folder's files with the model's, without loading them.

    Returns the names of the tensors that the model does not use. A hub model is matched when the workers load it.
    """
    if not Path(model.name).is_dir():
        return []
    try:
        stored = StoredModel(model)
        names = stored.stored_names
        _, unused = load_language_model(stored, key, "meta")
    except ConfigError:
        raise
    except Exception as error:  # safetensors, torch and transformers each raise their own types
        raise ConfigError(f"{key}: cannot read the weights in {model.name}. {one_line(error)}") from None
    return [names.get(name, name) for name in unused]


def _check_tokenizer(chat: ChatFormat) -> list[str]:
    """Refuses a tokenizer that cannot be the model's, and returns a warning if it is unlikely to be."""
    tokenizer = chat.tokenizer
    rows = chat.model_config.vocab_size
    advice = "Put the model's own tokenizer files beside it"
    if not chat.decode(chat.encode("The answer is 7."), special=False).strip():
        raise ConfigError(f"model.name: the tokenizer cannot spell plain text. {advice}.")
    if _highest_id(chat) >= rows:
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


def _unloadable(key: str, model: ModelConfig, chat: ChatFormat, needs_weights: bool = True) -> Iterator[str]:
    kind = chat.model_config.model_type
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not model.trust_remote_code:
        yield f"{key}: a '{kind}' model is not a causal language model."
    if needs_weights and Path(model.name).is_dir() and not weight_files(Path(model.name)):
        yield f"{key}: {model.name} has no weights (.safetensors or .bin files)."
    if (quantisation := StoredModel(model).quantisation) and quantisation.get("quant_method") not in EXPANDABLE:
        yield (
            f"{key}: a quantised model cannot be trained or sharded, and Baton expands only MXFP4 and FP8, "
            f"not {quantisation.get('quant_method', 'this kind')}. Use its float version."
        )


def misfits(config: Config, chat: ChatFormat, needs_weights: bool = True) -> Iterator[str]:
    """The settings that this model cannot run with."""
    model = chat.model_config
    rollout = config.rollout
    yield from _unloadable("model.name", config.model, chat, needs_weights)
    if chat.model_limit and chat.max_context > chat.model_limit:
        yield f"model.max_context: {chat.max_context} is more than the model's own limit, {chat.model_limit}."
    if config.data.chat_template_kwargs and not chat.has_template:
        yield "data.chat_template_kwargs: the tokenizer has no chat template. Set model.chat_template."
    heads = getattr(model, "num_attention_heads", 1)
    split = rollout.tensor_parallel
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


def skeleton(model: ModelConfig) -> Any:
    return without_weights(StoredModel(model))


def check_lora_targets(config: Config) -> None:
    """Refuses a target that the model lacks."""
    if config.lora.rank:
        lora.trained_layers(AdapterLayout(skeleton(config.model)), config.lora.targets)
