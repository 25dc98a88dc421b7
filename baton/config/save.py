"""The config as it may be shown: in the run folder and in MLflow, without secrets."""

import dataclasses
from typing import Any

from baton.config.schema import Config
from baton.config.secrets import shown_value, with_flag
from baton.config.tree import KeyPath


def public_tree(config: Config) -> dict[str, Any]:
    """The config as YAML data that loads again. Each secret becomes a reference to an environment variable."""
    tree = _public(config, ())
    if config.train.passes is not None:
        del tree["train"]["steps"]  # it is derived from the passes, and a config may give only one of the two
    return tree


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not tree or not isinstance(tree, dict | list):
        return {prefix[:-1]: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {key: leaf for name, value in items for key, leaf in flatten(value, f"{prefix}{name}.").items()}


def changed_keys(saved: dict[str, Any], config: Config) -> list[str]:
    """Where `config` differs from a saved tree. A key that the tree lacks counts as having its default."""
    before = flatten(_with_defaults(saved, config))
    now = flatten(_with_defaults(public_tree(config), config))
    return [key for key in before | now if before.get(key) != now.get(key)]


def _with_defaults(tree: Any, section: Any) -> Any:
    """`tree`, with the default value for each key of `section` that it lacks."""
    if isinstance(tree, list) and isinstance(section, list):
        return [*map(_with_defaults, tree, section), *tree[len(section) :]]
    if isinstance(tree, dict) and isinstance(section, dict):
        return {name: _with_defaults(value, section.get(name)) for name, value in tree.items()}
    if not isinstance(tree, dict) or not dataclasses.is_dataclass(section):
        return tree
    filled = dict(tree)
    for field in dataclasses.fields(section):
        if field.name in tree:
            filled[field.name] = _with_defaults(tree[field.name], getattr(section, field.name))
        elif field.default_factory is not dataclasses.MISSING:
            filled[field.name] = _public(field.default_factory(), ())
        elif field.default is not dataclasses.MISSING:
            filled[field.name] = field.default
    return filled


def _public(value: Any, path: KeyPath) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _public(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        pairs = enumerate(zip([None, *value], value))
        return [_public(item, with_flag((*path, place), before)) for place, (before, item) in pairs]
    if callable(value):
        return f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', type(value).__name__)}"
    if value is None or type(value) in (bool, float):
        return value
    if type(value) is int:
        return shown_value(path, value)
    return str(shown_value(path, value if isinstance(value, str) else repr(value)))
