"""From a YAML file or a mapping, with overrides, to a validated Config."""

import dataclasses
import functools
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from baton.config.code import map_code
from baton.config.hints import unknown_key
from baton.config.mcp import with_usual_spellings
from baton.config.references import FromEnvironment, as_written, is_resolvable, resolve_references
from baton.config.rules import broken_rules
from baton.config.schema import Config
from baton.config.tasks import OWN_SECTIONS, in_task, is_ever_drawn, without_task
from baton.config.tree import (
    MAX_BYTES,
    KeyPath,
    Unquoted,
    apply_override,
    copy_tree,
    default_reading,
    leaves,
    map_leaves,
    merge,
    parse_yaml,
    set_leaf,
)
from baton.errors import ConfigError
from baton.support.text_files import open_text

Source = str | os.PathLike[str] | Mapping[str, Any]

_MOSAIC_PARAMETERS = Path("/mnt/config/parameters.yaml")
# These sections are passed on to other libraries, which would take the text "no" for true. It is read as false there.
_PASSED_THROUGH = ("data.chat_template_kwargs.", "rollout.engine_args.", "train.composer.")
_BY_NAME = ("tasks", "data.eval", "rollout.mcp_servers")  # mappings from the user's own names to sections


@dataclasses.dataclass
class _Document:
    """A wrapper that gives pydantic's settings to the sections, which are plain dataclasses."""

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
    config: Config


def load_config(
    source: Source | None,
    overrides: Sequence[str] = (),
    parameters: Path | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    needs_data: bool = True,
) -> Config:
    """Merges the layers `source`, `parameters`, `overrides` and `extra`, of which a later one wins, and validates them.

    Unless `needs_data` is set, `data.train` may be left out, and is then the empty string.
    """
    if source is None and parameters is None:
        raise ConfigError("Name a config file, as in: baton train yamls/demo.yaml")
    base, platform, last = map(_layer, (source, parameters, extra))
    tree = copy_tree(merge(base, platform))
    for override in overrides:
        apply_override(tree, override)
    tree = merge(tree, last)
    tree = _expand_shorthands(map_leaves(with_usual_spellings(resolve_references(tree)), _typed_for_key))
    _choose_length(
        tree, [_train_keys(base), _train_keys(platform), _overridden_train_keys(overrides), _train_keys(last)]
    )
    config = _validate(tree) if needs_data and not tree.get("tasks") else _validate_with_optional_data(tree)
    _validate_tasks(config, needs_data)
    if problems := list(broken_rules(config)):
        raise ConfigError(*problems)
    config = _with_home_expanded(config)
    _mark_environment_values(tree, config)
    return config


def load_saved_keys(path: Path, keys: Sequence[str]) -> Config:
    """Reads only the given sections and dotted keys of a run's saved config. All others have their defaults.

    A variable in `env` is left out if it refers to one that is not set here.
    """
    saved = _layer(path)
    tree: dict[str, Any] = {}
    for key in keys:
        section, _, name = key.partition(".")
        if not name and section in saved:
            tree[section] = saved[section]
        elif isinstance(saved.get(section), dict) and name in saved[section]:
            tree.setdefault(section, {})[name] = saved[section][name]
    if isinstance(tree.get("env"), dict):
        tree["env"] = {name: value for name, value in tree["env"].items() if is_resolvable(value)}
    try:
        return _validate_with_optional_data(_expand_shorthands(map_leaves(resolve_references(tree), _typed_for_key)))
    except ConfigError as error:
        raise ConfigError(*(f"{path}: {problem}" for problem in error.problems)) from None


def platform_parameters() -> Path | None:
    """The file in which Databricks AI Runtime or MosaicML has put the job's `parameters`."""
    if named := os.environ.get("HYPERPARAMETERS_PATH"):
        return Path(named)
    return _MOSAIC_PARAMETERS if _MOSAIC_PARAMETERS.is_file() else None


def config_keys(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Every dotted key. A list's entries count as one section, as in `rewards.fn`, and so do named ones."""
    for field in dataclasses.fields(section):
        yield prefix + field.name, field
        if prefix != "tasks." and (inner := _section_in(field.type)):  # a task's sections are the ordinary ones
            yield from config_keys(inner, f"{prefix}{field.name}.")


def _section_in(kind: Any) -> Any:
    if dataclasses.is_dataclass(kind):
        return kind
    return next(filter(None, map(_section_in, typing.get_args(kind))), None)


def _layer(source: Source | None) -> dict[str, Any]:
    if source is None:
        return {}
    tree = copy_tree(source if isinstance(source, Mapping) else _read(Path(source)))
    if not isinstance(tree, dict):
        raise ConfigError(f"{source}: a config is a mapping of keys such as 'model' and 'data'.")
    if isinstance(tasks := tree.get("tasks"), dict):
        tree["tasks"] = {str(name): task for name, task in tasks.items()}
    return tree


def _train_keys(layer: dict[str, Any]) -> set[str]:
    """The keys of the `train` section that a layer sets. A reference to a whole section may set any of them."""
    train = layer.get("train") or {}
    return set(train) if isinstance(train, dict) else {"steps", "passes"}


def _overridden_train_keys(overrides: Sequence[str]) -> set[str]:
    names = {override.partition("=")[0] for override in overrides}
    return {key for key in ("steps", "passes") if names & {"train", f"train.{key}"}}


def _choose_length(tree: dict[str, Any], keys_by_layer: list[set[str]]) -> None:
    """`train.steps` and `train.passes` both give the run's length, so only the one from the later layer is kept."""
    train = tree.get("train")
    if not isinstance(train, dict) or train.get("passes") is None:
        return
    if train.get("steps") is None:
        train.pop("steps", None)
        return
    latest = next(found for keys in reversed(keys_by_layer) if (found := keys & {"steps", "passes"}))
    if len(latest) == 2:
        raise ConfigError("train.passes: this and train.steps both give the length of the run. Remove one of them.")
    del train["passes" if "steps" in latest else "steps"]


def _with_home_expanded(config: Config) -> Config:
    def expand(path: Any) -> Any:
        return os.path.expanduser(path) if isinstance(path, str) else path

    config.output_dir = expand(config.output_dir)
    config.model.name = expand(config.model.name)
    config.teacher.name = expand(config.teacher.name)
    config.reference.name = expand(config.reference.name)
    config.lora.adapter = expand(config.lora.adapter)
    config.checkpoint.dir = expand(config.checkpoint.dir)
    config.checkpoint.export_dir = expand(config.checkpoint.export_dir)
    return map_code(config, expand)


def _read(path: Path) -> Any:
    try:
        with open_text(path) as file:
            return parse_yaml(file.read(MAX_BYTES + 1), str(path), keep_spelling=True)
    except OSError as error:
        hint = f" Name the run's config: {path / 'config.yaml'}" if os.path.isfile(path / "run.json") else ""
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.{hint}") from None


@functools.cache
def _types_by_key() -> dict[str, set[Any]]:
    return {key: {field.type, *typing.get_args(field.type)} for key, field in config_keys()}


def _typed_for_key(path: KeyPath, value: Any) -> Any:
    """Gives an unquoted scalar the type that its key takes. Where that is text, `1.10` stays as it was typed."""
    if not isinstance(value, Unquoted):
        return value
    key = _schema_key(path)
    if key.startswith(_PASSED_THROUGH):
        return value.value
    if key.startswith("env.") and isinstance(value.value, float):
        return value.value  # refused later, with the advice to quote it
    takes_text = str in _types_by_key().get(key, ()) or key.startswith(("env.", "rewards.columns."))
    return value.text if takes_text else default_reading(value)


def _mark_environment_values(tree: dict[str, Any], config: Config) -> None:
    """Marks the values that came from environment variables again, since validation turns them into plain text."""
    origins = {tuple(map(str, path)): value for path, value in leaves(tree)}
    for path, value in list(leaves(config)):
        origin = origins.get(tuple(map(str, path)))
        if isinstance(origin, FromEnvironment) and isinstance(value, str):
            set_leaf(config, path, FromEnvironment.of(value, origin.written, origin.parts))


def _expand_shorthands(tree: dict[str, Any]) -> dict[str, Any]:
    """Expands the shorthands: an empty section, a reward given by its name, and an adapter without `model.name`."""
    sections = {field.name for field in dataclasses.fields(Config) if field.default is dataclasses.MISSING}
    tree = {name: value for name, value in tree.items() if value is not None or name not in sections}
    model, lora = tree.get("model", {}), tree.get("lora")
    if isinstance(model, dict) and "name" not in model and isinstance(lora, dict) and lora.get("adapter"):
        tree["model"] = model | {"name": lora["adapter"]}  # the checks replace it with the adapter's base model
    if isinstance(tasks := tree.get("tasks"), dict):  # null removes a task that an earlier layer has
        tree["tasks"] = {name: _expand_task(task) for name, task in tasks.items() if task is not None}
    if isinstance(tree.get("loggers"), list):
        tree["loggers"] = [entry if isinstance(entry, dict) else {"name": entry} for entry in tree["loggers"]]
    if isinstance(env := tree.get("env"), dict):
        tree["env"] = {str(name): str(v).lower() if isinstance(v, bool) else v for name, v in env.items()}
    return _expand_task(tree)


def _expand_task(tree: Any) -> Any:
    """For one of the `tasks`, or for the top level: a reward given by its name, and a held-out set by its source."""
    if not isinstance(tree, dict):
        return tree
    tree = {name: value for name, value in tree.items() if value is not None or name not in OWN_SECTIONS}
    if isinstance(tree.get("rewards"), list):
        tree["rewards"] = [entry if isinstance(entry, dict) else {"fn": entry} for entry in tree["rewards"]]
    if isinstance(data := tree.get("data"), dict) and isinstance(data.get("eval"), dict):
        given = {str(name): entry for name, entry in data["eval"].items() if entry is not None}
        sets = {name: entry if isinstance(entry, dict) else {"source": entry} for name, entry in given.items()}
        tree["data"] = data | {"eval": sets or None}
    return tree


def _validate_tasks(config: Config, needs_data: bool) -> None:
    """Checks the keys that each task gives as those of an ordinary config, and gives their values their types."""
    problems = []
    for name, task in config.tasks.items():
        sections = {"data": task.data, "rollout": task.rollout, "eval": task.eval}
        validate = _validate if needs_data and is_ever_drawn(task) else _validate_with_optional_data
        try:
            alone = validate({"model": {"name": config.model.name}, **sections})
        except ConfigError as error:
            problems += [in_task(name, problem) for problem in error.problems]
            continue
        for section, given in sections.items():
            given.update({key: getattr(getattr(alone, section), key) for key in given})
    if problems:
        raise ConfigError(*problems)


@functools.cache
def _validator() -> pydantic.TypeAdapter[_Document]:
    return pydantic.TypeAdapter(_Document)


def _validate(tree: dict[str, Any]) -> Config:
    problems = dict(_booleans_for_numbers(tree))
    if isinstance(env := tree.get("env"), dict):
        advice = "put this number in quotes, or it would be respelt (1.10 as 1.1)."
        problems |= {f"env.{name}": advice for name, value in env.items() if isinstance(value, float)}
    try:
        config = _validator().validate_python({"config": tree}).config
    except pydantic.ValidationError as error:
        for detail in error.errors():
            if not _is_for_other_form(detail):
                problems.setdefault(*_explain(detail))
    if problems:
        raise ConfigError(*(f"{name}: {problem}" for name, problem in problems.items()))
    return config


def _validate_with_optional_data(tree: dict[str, Any]) -> Config:
    data = tree.get("data", {})
    if not isinstance(data, dict) or data.get("train"):
        return _validate(tree)
    config = _validate(tree | {"data": data | {"train": "none"}})  # the schema itself requires the key
    config.data.train = ""
    return config


def _booleans_for_numbers(tree: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """pydantic would read `true` as 1."""
    for path, value in leaves(tree):
        if isinstance(value, bool) and {int, float} & _types_by_key().get(_schema_key(path), set()):
            yield ".".join(map(str, path)), f"expected a number, got {str(value).lower()}."


def _schema_key(path: Sequence[Any]) -> str:
    key, is_name = "", False
    for part in without_task(tuple(path)):
        if not is_name and not isinstance(part, int):
            key = f"{key}.{part}" if key else str(part)
        is_name = not is_name and key in _BY_NAME
    return key


def _is_for_other_form(detail: Mapping[str, Any]) -> bool:
    """pydantic also reports that named held-out sets with a mistake in them are not a single path."""
    return detail["loc"][1:] == ("data", "eval", "str") and isinstance(detail["input"], dict)


def _explain(detail: Mapping[str, Any]) -> tuple[str, str]:
    """One of pydantic's errors, as the dotted key and its problem."""
    path = detail["loc"][1:]
    keys = dict(config_keys())
    if path[:2] == ("data", "eval"):
        path = path[:2] + path[3:]  # without the member of the union
    if detail["type"] == "unexpected_keyword_argument":
        return ".".join(map(str, path)), unknown_key(_schema_key(path), detail["input"], keys)
    if path[:2] in (("rollout", "environment"), ("rollout", "environment_kind"), ("lora", "targets")):
        path = path[:2]
    elif path[0] == "tasks" and path[2:3] == ("weight",):
        path = path[:3]
    elif path[-1] in ("str", "callable"):  # pydantic reports each member of a union
        path = path[:-1]
    field = keys.get(_schema_key(path))
    description = field and re.sub(r"\[(.*?)\]\(.*?\)", r"\1", field.metadata["description"])  # without its links
    meaning = f" ({description})" if description else ""
    if detail["type"] == "missing":
        return ".".join(map(str, path)), f"this key is required.{meaning}"
    expected = "Input should be a mapping of keys" if detail["type"] == "dataclass_type" else detail["msg"]
    shown = map_leaves(detail["input"], lambda _, leaf: as_written(leaf))
    got = "" if path[0] == "env" or path[-1] in ("args", "api_key") else f", got {shown!r:.80}"
    return ".".join(map(str, path)), f"{expected.replace('Input should be', 'expected')}{got}.{meaning}"
