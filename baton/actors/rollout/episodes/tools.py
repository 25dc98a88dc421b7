"""The tools of a task: plain Python functions, an environment's methods, and those of tool servers."""

import asyncio
import copy
import inspect
import json
import re
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import pydantic

from baton import user_code
from baton.actors.rollout.episodes.user_calls import UserThread
from baton.actors.rollout.tool_servers.interface import ToolServer, ToolSession
from baton.actors.rollout.tool_servers.python_tool import PythonTool
from baton.config.python_tool import PYTHON
from baton.config.schema import RolloutConfig
from baton.errors import ConfigError, one_line
from baton.models.text.messages import is_content_parts, text_of_parts
from baton.support.extras import require
from baton.types import Code

CallMethod = Callable[[str, dict[str, Any]], Awaitable[str]]  # of an episode's environment: by name, with arguments


class Toolbox:
    """Tools by name: their JSON schemas, and calls to them with checked arguments and a time limit."""

    def __init__(self, tools: Sequence[Code], timeout: float) -> None:
        self._timeout = timeout
        self._tools: dict[str, tuple[Callable[..., Any] | None, Any]] = {}  # None for a method of the environment
        self._servers: list[ToolServer] = []
        self._sessions: dict[str, ToolSession] = {}  # by tool, in an episode's own toolbox
        self.schemas: list[dict[str, Any]] = []
        for i, code in enumerate(tools):
            self._load(code, f"rollout.tools.{i}")

    @classmethod
    def of(cls, config: RolloutConfig) -> "Toolbox":
        """All the tools that the config names. It blocks while it asks each server for its tools."""
        toolbox = cls([], config.tool_timeout)
        for i, code in enumerate(config.tools):
            if code != PYTHON:
                toolbox._load(code, f"rollout.tools.{i}")
        if PYTHON in config.tools:
            toolbox._add_server(PythonTool(config.python), "Rename yours.")
        for name, entry in config.mcp_servers.items():
            require("mcp", "mcp", "rollout.mcp_servers")
            from baton.actors.rollout.tool_servers.mcp_server import McpServer

            server = McpServer(name, entry, config.tool_timeout)
            toolbox._add_server(server, "Give the server a `prefix`, or choose its `tools`.")
        return toolbox

    def _load(self, code: Code, key: str) -> None:
        self.add(user_code.name_of(code), user_code.load(code, key), key)

    def _add_server(self, server: ToolServer, fix: str) -> None:
        if clashes := [name for name in _names(server.schemas) if name in _names(self.schemas)]:
            raise ConfigError(f"{server.key}: there are two tools named '{clashes[0]}'. {fix}")
        self._servers.append(server)
        self.schemas += server.schemas

    @property
    def notes(self) -> list[str]:
        return [server.note for server in self._servers]

    def copy(self) -> "Toolbox":
        """A toolbox with the same servers, to which an environment can add its methods."""
        other = copy.copy(self)
        other._tools = dict(self._tools)
        other.schemas = list(self.schemas)
        return other

    @asynccontextmanager
    async def for_episode(self) -> AsyncIterator["Toolbox"]:
        """This toolbox with a session on each server. Entering it may wait for other episodes to end."""
        own = copy.copy(self)
        own._sessions = {}
        async with AsyncExitStack() as stack:
            for server in self._servers:  # always in this order, so that no two episodes wait for each other
                session = await stack.enter_async_context(server.session())
                own._sessions |= dict.fromkeys(_names(server.schemas), session)
            yield own

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers))

    def add(self, name: str, function: Callable[..., Any], key: str, owner: type | None = None) -> None:
        """`owner` is the environment's class, if `function` is one of its methods."""
        if name in _names(self.schemas):
            raise ConfigError(f"{key}: there are two tools named '{name}'. Rename one.")
        takes_self = owner is not None and not isinstance(inspect.getattr_static(owner, name), staticmethod)
        try:
            description, model = _describe(function, takes_self)
            parameters = _without_titles(model.model_json_schema())
        except (pydantic.PydanticUserError, NameError, TypeError) as error:
            raise ConfigError(f"{key}: its parameters cannot be given in JSON. {one_line(error)}") from None
        self._tools[name] = None if owner else function, model
        schema = {"name": name, "description": description, "parameters": parameters}
        self.schemas.append({"type": "function", "function": schema})

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        call_method: CallMethod | None = None,
        failures: dict[str, str] | None = None,
    ) -> tuple[str, bool]:
        """The text for the model, and whether the call failed. If the tool raised or timed out, `failures` gets why."""
        if name in self._sessions:
            text, failed, failure = await self._sessions[name].call(name, arguments)
            if failure and failures is not None:
                failures.setdefault(name, failure)
            return text, failed
        if name not in self._tools:
            return f"Error: there is no tool '{name}'. The tools are: {', '.join(_names(self.schemas))}.", True
        function, model = self._tools[name]
        try:
            checked = model.model_validate(arguments)
        except pydantic.ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, entry['loc']))}: {entry['msg']}" for entry in error.errors())
            return f"Error: wrong arguments. {problems}", True
        given = {model.model_fields[field].alias: getattr(checked, field) for field in checked.model_fields_set}
        try:
            with UserThread() as thread:
                async with asyncio.timeout(self._timeout) as limit:
                    if function is None:
                        assert call_method is not None
                        result = await call_method(name, given)
                    else:
                        result = await thread.call(function, **given)
            return as_text(result), False
        except Exception as error:
            if failures is not None:
                overran = f"It ran past rollout.tool_timeout ({self._timeout:g} s)."
                failures.setdefault(name, overran if limit.expired() else _traceback_with_advice(error))
            reason = f"timed out after {self._timeout:g} s." if limit.expired() else one_line(error)
            return f"Error: {reason}", True


def _names(schemas: list[dict[str, Any]]) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def as_text(result: Any) -> str:
    if is_content_parts(result):
        result = text_of_parts(result, gap="")
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def _traceback_with_advice(error: Exception) -> str:
    advice = "\nTools do not run on the main thread. Remove the alarm, and set rollout.tool_timeout instead."
    traceback = user_code.user_traceback(error)
    return traceback + advice if "signal only works in main thread" in str(error) else traceback


def _describe(function: Callable[..., Any], skip_self: bool) -> tuple[str, Any]:
    """The docstring's summary, and a model of the signature with descriptions from `Args:` or `:param` lines."""
    doc = inspect.getdoc(function) or ""
    summary, *rest = re.split(r"(?m)^(?=(?:Args|Arguments|Returns|Raises):|:param )", doc, maxsplit=1)
    entries = re.findall(r"(?m)^( +|:param )(\w+)(?: \(.*?\))?: *(.*(?:\n\1 +.*)*)", "".join(rest))
    meanings = {name: " ".join(text.split()) for _, name, text in entries}
    hints = typing.get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
    fields: dict[str, Any] = {}
    parameters = list(inspect.signature(function).parameters.items())
    for name, parameter in parameters[1:] if skip_self else parameters:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            default = ... if parameter.default is parameter.empty else parameter.default
            described: dict[str, Any] = {"description": meanings[name]} if name in meanings else {}
            # Aliases, because a parameter may be called `json` or `schema`, which a pydantic field may not.
            fields[f"field_{name}"] = hints.get(name, Any), pydantic.Field(default, alias=name, **described)
    settings = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return summary.strip(), pydantic.create_model("Arguments", __config__=settings, **fields)


def _without_titles(schema: dict[str, Any]) -> dict[str, Any]:
    for entry in (schema, *schema["properties"].values()):
        entry.pop("title", None)
    del schema["additionalProperties"]
    return schema
