"""`${a.b}` and `${env:NAME}` in a config."""

import os
import re
from typing import Any

from baton.config.tree import MAX_BYTES, SizeLimit, leaves, map_leaves
from baton.errors import ConfigError, nearest

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_LEFT_OUT = object()  # an optional reference to a variable that is not set


class FromEnvironment(str):
    """Text that came in through `${env:NAME}`, in whole or in part."""

    written: str  # the text as the config gives it, with its references
    parts: list[str]  # the variables' values

    @classmethod
    def of(cls, text: str, written: str, parts: list[str]) -> "FromEnvironment":
        found = cls(text)
        found.written = written
        found.parts = parts
        return found


def resolve_references(tree: dict[str, Any]) -> dict[str, Any]:
    """Replaces `${a.b}` and `${env:NAME}`; `$${` is a literal `${`. `variables` exists only to be referred to.

    A key whose value is `${env:NAME?}` is left out if the variable is not set.
    """
    limit = SizeLimit()

    def resolve(value: Any, where: str, chain: tuple[str, ...], depth: int) -> Any:
        limit.count(depth)
        if isinstance(value, dict):
            found = {k: resolve(v, f"{where}.{k}".lstrip("."), chain, depth + 1) for k, v in value.items()}
            return {name: item for name, item in found.items() if item is not _LEFT_OUT}
        if isinstance(value, list):
            items = [resolve(item, f"{where}.{i}", chain, depth + 1) for i, item in enumerate(value)]
            return [item for item in items if item is not _LEFT_OUT]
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

        if whole := _REFERENCE.fullmatch(value):
            return target(whole)
        pieces = []
        end = 0
        for match in _REFERENCE.finditer(value):
            pieces += [value[end : match.start()], target(match)]
            end = match.end()
        return _joined([*pieces, value[end:]])

    return resolve({name: value for name, value in tree.items() if name != "variables"}, "", (), 0)


def is_resolvable(value: Any) -> bool:
    """Whether a value can be resolved by itself, with the variables that are set now."""
    try:
        resolve_references({"value": value})
    except ConfigError:
        return False
    return True


def _variable(reference: str, where: str) -> Any:
    name = reference.removesuffix("?")
    if name in os.environ:
        return FromEnvironment.of(os.environ[name], f"${{env:{reference}}}", [os.environ[name]])
    if name == reference:
        raise ConfigError(f"{where}: the environment variable {name} is not set.")
    return _LEFT_OUT


def _joined(pieces: list[Any]) -> str:
    pieces = [piece for piece in pieces if piece is not _LEFT_OUT]
    text = "".join(map(str, pieces))
    parts = [part for _, leaf in leaves(pieces) if isinstance(leaf, FromEnvironment) for part in leaf.parts]
    if not parts:
        return text
    written = map_leaves(pieces, lambda _, leaf: as_written(leaf))
    return FromEnvironment.of(text, "".join(map(str, written)), parts)


def as_written(value: Any) -> Any:
    """How to write this value in a config: with its `${env:...}` references back, and any literal `${` escaped."""
    if isinstance(value, FromEnvironment):
        return value.written
    return re.sub(r"\$\{[^{}]*\}", r"$\g<0>", value) if isinstance(value, str) else value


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
