"""A config as nested dicts and lists: YAML, `key=value` overrides and `${...}` references."""

import os
import re
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import yaml

from baton.errors import ConfigError, nearest

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000  # after anchors and references are expanded

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,99})",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, and `007`, `12:30`, `no` and dates as the text they are. Refuses a repeated key."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(rf"(?:{pattern})\Z")) for tag, pattern in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for name, _ in node.value:
            if isinstance(name, yaml.ScalarNode) and name.value != "<<":
                if name.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{name.value}' is given twice", problem_mark=name.start_mark)
                seen.add(name.value)
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes text that either this loader or an ordinary one would read as something else."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        **yaml.SafeDumper.yaml_implicit_resolvers,
        **_Loader.yaml_implicit_resolvers,
    }


def parse_yaml(text: str, source: str) -> Any:
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source}: a config may be at most {MAX_BYTES // 1024} KiB.")
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise ConfigError(f"{source}: a config may nest at most {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Budget:
    """Stops anchors and references that expand without bound."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def spend(self, depth: int) -> None:
        self._left -= 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"A config may nest at most {MAX_DEPTH} levels, anchors and references included.")
        if self._left < 0:
            raise ConfigError(f"A config may hold at most {MAX_VALUES:,} values, anchors and references included.")


def copy_tree(tree: Any) -> Any:
    """A copy that shares nothing, so that an override of an anchored value changes one place only."""
    budget = _Budget()

    def copy(value: Any, depth: int) -> Any:
        budget.spend(depth)
        if isinstance(value, Mapping):
            return {name: copy(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return copy(tree, 0)


def merge(below: Any, above: Any) -> Any:
    if not isinstance(below, dict) or not isinstance(above, dict):
        return above
    return below | {name: merge(below.get(name), value) for name, value in above.items()}


def apply_override(tree: dict[str, Any], override: str) -> None:
    name, equals, text = override.partition("=")
    if not equals or not name:
        raise ConfigError(f"'{override}' is not an override. Write key=value, such as train.lr=1e-5.")
    *parents, leaf = re.sub(r"\[(\d+)\]", r".\1", name).split(".")
    node: Any = tree
    for part in parents:
        slot = _slot(node, part, name)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        elif parents[0] == "rewards" and isinstance(node, list) and not isinstance(node[slot], dict):
            node[slot] = {"fn": node[slot]}
        node = node[slot]
    node[_slot(node, leaf, name)] = _override_value(text, name)


def _override_value(text: str, name: str) -> Any:
    """YAML for numbers, quoted text, lists and mappings. Anything else is kept as typed, `#` and `: ` included."""
    if re.match(r"""[\["']|\{\s*(\}|["']|[\w.]+:)""", text) or re.fullmatch("|".join(_SCALARS.values()), text):
        return copy_tree(parse_yaml(text, f"The override of {name}"))
    return text


def _slot(node: Any, part: str, name: str) -> Any:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    found = f"a list of {len(node)}, numbered from 0" if isinstance(node, list) else "a single value"
    raise ConfigError(f"{name}: there is no '{part}' here, only {found}.")


def resolve_references(tree: dict[str, Any]) -> dict[str, Any]:
    """Replaces `${a.b}` and `${env:NAME}`; `$${` is a literal `${`. `variables` exists only to be referred to."""
    budget = _Budget()

    def resolve(value: Any, where: str, chain: tuple[str, ...], depth: int) -> Any:
        budget.spend(depth)
        if isinstance(value, dict):
            return {k: resolve(v, f"{where}.{k}".lstrip("."), chain, depth + 1) for k, v in value.items()}
        if isinstance(value, list):
            return [resolve(item, f"{where}.{i}", chain, depth + 1) for i, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        size = len(value)

        def target(match: re.Match[str]) -> Any:
            nonlocal size
            if match[1]:
                return match[0][1:]
            if match[2] in chain:
                raise ConfigError(f"{where}: the references {' -> '.join((*chain, match[2]))} form a loop.")
            if match[2].startswith("env:"):
                return _variable(match[2][4:], where)
            found = resolve(_look_up(tree, match[2], where), match[2], (*chain, match[2]), depth + 1)
            if (size := size + len(str(found))) > MAX_BYTES:
                raise ConfigError(f"{where}: references expand this value past {MAX_BYTES // 1024} KiB.")
            return found

        whole = _REFERENCE.fullmatch(value)
        return target(whole) if whole else _REFERENCE.sub(lambda match: str(target(match)), value)

    return resolve({name: value for name, value in tree.items() if name != "variables"}, "", (), 0)


def _variable(name: str, where: str) -> str:
    if name not in os.environ:
        raise ConfigError(f"{where}: the environment variable {name} is not set.")
    return os.environ[name]


def _look_up(tree: dict[str, Any], reference: str, where: str) -> Any:
    node: Any = tree
    for part in reference.split("."):
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            node = node[int(part)]
        elif isinstance(node, dict) and part in node:
            node = node[part]
        else:
            hint = nearest(part, map(str, node)) if isinstance(node, dict) else ""
            raise ConfigError(f"{where}: ${{{reference}}} names no key in the config.{hint} A literal '${{' is '$${{'.")
    return node
