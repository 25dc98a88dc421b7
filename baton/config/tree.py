"""A config as nested dicts and lists: YAML and `key=value` overrides."""

import dataclasses
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar

import yaml

from baton.errors import ConfigError, nearest

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000  # after anchors and references are expanded

KeyPath = tuple[Any, ...]  # mapping keys and list indices, from the root down

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,99})",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "switch": r"yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "merge": r"<<",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Unquoted:
    """A scalar such as `1.10` or `no`, which is text under some keys and a number or a boolean under others."""

    text: str
    value: int | float | bool

    def __str__(self) -> str:
        return self.text if isinstance(self.value, bool) else str(self.value)

    __repr__ = __str__


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, and `007`, `12:30` and dates as the text they are. Refuses a repeated key."""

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


class _ConfigLoader(_Loader):
    """Keeps how numbers and words such as `no` were typed, until it is known which key they belong to."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return {default_reading(name): value for name, value in super().construct_mapping(node, deep).items()}

    def unquoted(self, node: Any) -> Unquoted:
        if node.tag == _TAG + "switch":
            return Unquoted(node.value, node.value.lower() in ("yes", "on"))
        return Unquoted(node.value, yaml.SafeLoader.yaml_constructors[node.tag](self, node))


_Loader.add_constructor(_TAG + "switch", lambda _, node: node.value)
for _kind in ("int", "float", "switch"):
    _ConfigLoader.add_constructor(_TAG + _kind, _ConfigLoader.unquoted)


class _Dumper(yaml.SafeDumper):
    """Quotes text that either this loader or an ordinary one would read as something else."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        **yaml.SafeDumper.yaml_implicit_resolvers,
        **_Loader.yaml_implicit_resolvers,
    }


def parse_yaml(text: str, source: str, keep_spelling: bool = False) -> Any:
    """With `keep_spelling`, numbers and words such as `no` come back as Unquoted."""
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source}: a config may be at most {MAX_BYTES // 1024} KiB.")
    try:
        return yaml.load(text, _ConfigLoader if keep_spelling else _Loader)
    except RecursionError:
        raise ConfigError(f"{source}: a config may nest at most {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None
    except (LookupError, AttributeError, TypeError):  # what PyYAML raises for `!!bool x` and the like
        raise ConfigError(f"{source}: not valid YAML: a value does not fit its `!!` tag. Remove the tag.") from None


def default_reading(value: Any) -> Any:
    """How an Unquoted is read when its key has no declared type: a number as a number, and `no` or `on` as text."""
    if not isinstance(value, Unquoted):
        return value
    return value.text if isinstance(value.value, bool) else value.value


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class SizeLimit:
    """Counts the values of a tree as it is built, to stop anchors and references that expand without bound."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def count(self, depth: int) -> None:
        self._left -= 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"A config may nest at most {MAX_DEPTH} levels, anchors and references included.")
        if self._left < 0:
            raise ConfigError(f"A config may hold at most {MAX_VALUES:,} values, anchors and references included.")


def copy_tree(tree: Any) -> Any:
    """A copy that shares nothing, so that an override of an anchored value changes one place only."""
    limit = SizeLimit()

    def copy(value: Any, depth: int) -> Any:
        limit.count(depth)
        if isinstance(value, Mapping):
            return {name: copy(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return copy(tree, 0)


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every scalar in a tree or in a Config, with its path."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type | Unquoted):
        tree = vars(tree)
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, name))
    else:
        yield path, tree


def set_leaf(tree: Any, path: KeyPath, value: Any) -> None:
    """`path` is one that `leaves` gave."""
    node = vars(tree) if dataclasses.is_dataclass(tree) else tree
    if len(path) == 1:
        node[path[0]] = value
    else:
        set_leaf(node[path[0]], path[1:], value)


def map_leaves(tree: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    if isinstance(tree, dict):
        return {name: map_leaves(value, change, (*path, name)) for name, value in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(value, change, (*path, place)) for place, value in enumerate(tree)]
    return change(path, tree)


def merge(below: Any, above: Any) -> Any:
    """Mappings are merged key by key. Any other value in `above`, a list included, replaces the one in `below`."""
    if not isinstance(below, dict) or not isinstance(above, dict):
        return above
    return below | {name: merge(below.get(name), value) for name, value in above.items()}


def apply_override(tree: dict[str, Any], override: str) -> None:
    """Applies `a.b=value` in place. A list's entries are numbered, as in `rewards.0.weight` or `rewards[0].weight`."""
    name, equals, text = override.partition("=")
    if not equals or not name:
        raise ConfigError(f"'{override}' is not an override. Write key=value, such as train.lr=1e-5.")
    *parents, leaf = re.sub(r"\[(\d+)\]", r".\1", name).split(".")
    node: Any = tree
    for part in parents:
        slot = _slot(node, part, name)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        elif "rewards" in (parents[0], *parents[2:3]) and isinstance(node, list) and not isinstance(node[slot], dict):
            node[slot] = {"fn": node[slot]}
        elif parents[0] == "loggers" and isinstance(node, list) and not isinstance(node[slot], dict):
            node[slot] = {"name": node[slot]}
        node = node[slot]
    if parents == ["tasks"] and text == "null" and isinstance(node, dict) and leaf not in map(str, node):
        raise ConfigError(f"{name}: there is no such task to remove.{nearest(leaf, list(map(str, node)))}")
    node[_slot(node, leaf, name)] = _override_value(text, name)


def _override_value(text: str, name: str) -> Any:
    """YAML for numbers, quoted text, lists and mappings. Anything else is kept as typed, `#` and `: ` included."""
    if re.match(r"""[\["']|\{\s*(\}|["']|[\w.-]+:)""", text) or re.fullmatch("|".join(_SCALARS.values()), text):
        return copy_tree(parse_yaml(text, f"The override of {name}", keep_spelling=True))
    return text


def _slot(node: Any, part: str, name: str) -> Any:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    found = f"a list of {len(node)}, numbered from 0" if isinstance(node, list) else "a single value"
    raise ConfigError(f"{name}: there is no '{part}' here, only {found}.")
