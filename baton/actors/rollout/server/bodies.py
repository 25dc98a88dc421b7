"""What the bodies of all the APIs share: their limits, their sampling settings and their errors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BaseModel, Field

from baton.support.strict_json import check_size, read_json
from baton.types import Message

MAX_REPLIES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024

_T = TypeVar("_T")
Items = Annotated[list[_T], Field(fail_fast=True)]  # or each bad item of a long list would get an error of its own
TokenIds = Items[Annotated[int, Field(ge=0, strict=True)]]
StopText = Annotated[str, Field(min_length=1, max_length=256)]
StopTexts = Annotated[Items[StopText], Field(max_length=16)]
ToolName = Annotated[str, Field(min_length=1, max_length=1024)]


class ApiError(Exception):
    """A refused request, with its HTTP status and a body in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(BaseModel):
    """The fields that every API takes. Those that no class names are in `model_extra`."""

    model_config = pydantic.ConfigDict(extra="allow")

    stream: bool | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    chat_template_kwargs: dict[str, Any] | None = None

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _only_reach_the_template(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        """A client that could pass `chat_template` could run a template of its own on the server."""
        reserved = {"chat_template", "reply", "earlier", "required_prefix", "return_assistant_tokens_mask"}
        if taken := reserved & set(options or {}):
            raise ValueError(f"{taken.pop()} cannot be set by a request")
        return options

    def refuse(self, *names: str) -> None:
        """For fields that would change what a request means, so that it would be wrong to ignore them."""
        for name in names:
            if (self.model_extra or {}).get(name):
                raise ApiError(f"{name} is not supported. Leave it out.", name)


B = TypeVar("B", bound=Body)


def parse_body(kind: type[B], body: bytes) -> B:
    try:
        return kind.model_validate(read_json(body))
    except pydantic.ValidationError as error:
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union's members, the nearest to fit
        where = ".".join(str(part) for part in deepest["loc"] if "[" not in str(part))[:200]
        raise ApiError(f"{where or 'The body'}: {deepest['msg']:.300}.", where or None) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None


def limit_arguments(texts: Iterable[str]) -> None:
    """Calls' arguments are JSON inside JSON, and have the same limits as the body, taken together."""
    check_size("".join(texts).encode())


def tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> Message:
    """A call in a history, as chat templates take it."""
    try:
        parsed = read_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ApiError(f"The arguments of a call to {name:.60} are not valid JSON: {error}") from None
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


def tool_schema(name: str, description: str | None, parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A tool, as chat templates take it."""
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}
