"""A replica's HTTP server. Only this module imports the web stack.

Requests under /v1 are answered and forgotten. Requests under /episodes/<secret>/v1 are the turns of that episode.
Each API, in apis/, translates a body into an `Ask`, which an `Exchange` answers.
"""

from __future__ import annotations

import asyncio
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from baton.actors.rollout.engines.interface import Engine, EngineError
from baton.actors.rollout.episodes.conversation import Conversation
from baton.actors.rollout.episodes.prompting import Prompter, Turn
from baton.actors.rollout.server.apis import chat, completions, messages, responses
from baton.actors.rollout.server.apis.interface import Api, Json
from baton.actors.rollout.server.bodies import MAX_MESSAGES, ApiError
from baton.actors.rollout.server.exchange import Exchange
from baton.actors.rollout.server.prompts import Caller
from baton.config.schema import RolloutConfig

MAX_BODY_BYTES = 8 << 20
MAX_BYTES_WITH_ECHOES = 64 << 20
_ECHOED = re.compile(rb'("(?:prompt_token_ids|generation_token_ids|generation_log_probs)"\s*+:\s*+\[)[-+.eE\d,\s]*+')
_SHUTDOWN_SECONDS = 2


class Endpoint:
    """Serves a replica's engine over HTTP, on the replica's own event loop."""

    def __init__(self, config: RolloutConfig, model_name: str, engine: Engine, prompter: Prompter) -> None:
        self._config = config
        self._engine = engine
        self._outsiders = Caller(config, prompter, model_name)
        self._episodes: dict[str, Caller] = {}

    async def start(self, node_address: str) -> str:
        """Binds a free port, and returns the base URL once requests are being answered."""
        host = self._config.http_host
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits 40 ms behind its headers
        in_url = f"[{host}]" if ":" in host else host
        public = node_address if host in ("0.0.0.0", "::") else in_url
        self._root = f"http://{public}:{listener.getsockname()[1]}"
        failures = (ApiError, HTTPException, EngineError, ClientDisconnect)
        app = Starlette(routes=self._routes(), exception_handlers=dict.fromkeys(failures, _error_response))
        # Clients drop idle connections after 5 s. Closing ours any sooner would race with their next request.
        options: Any = {"timeout_keep_alive": 600, "timeout_graceful_shutdown": _SHUTDOWN_SECONDS, "backlog": 4096}
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", **options))
        self._server.capture_signals = nullcontext  # type: ignore[assignment,method-assign]
        self._serving = asyncio.create_task(self._server.serve([listener]))
        while not self._server.started:
            await asyncio.wait([self._serving], timeout=0.01)
            if self._serving.done():
                self._serving.result()
        return f"{self._root}/v1"

    async def close(self) -> None:
        self._server.should_exit = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._serving, _SHUTDOWN_SECONDS + 1)

    @contextmanager
    def recording(self, conversation: Conversation, rollout: RolloutConfig | None = None) -> Iterator[dict[str, str]]:
        """An agent's connection settings. The secret in the URL authenticates it, until the episode ends.

        `rollout` has the limits of the episode's task, if those are not the run's.
        """
        secret = secrets.token_urlsafe(18)
        caller = replace(self._outsiders, rollout=rollout or self._config, episode=conversation, histories={})
        self._episodes[secret] = caller
        try:
            yield {"base_url": f"{self._root}/episodes/{secret}/v1", "model": caller.model_name, "api_key": secret}
        finally:
            del self._episodes[secret]

    def _routes(self) -> list[Route]:
        posts = {
            "/v1/chat/completions": partial(self._reply, chat.ChatApi),
            "/v1/completions": partial(self._reply, completions.CompletionsApi),
            "/v1/responses": partial(self._reply, responses.ResponsesApi),
            "/tokenize": partial(self._count, chat.tokenize),
        }
        for version in ("/v1", "/v1/v1"):  # Anthropic's client adds /v1 to a base URL that already ends with it
            posts[f"{version}/messages"] = partial(self._reply, messages.MessagesApi)
            posts[f"{version}/messages/count_tokens"] = partial(self._count, messages.count_tokens)
        routes = [Route("/healthz", lambda _: JSONResponse({"status": "ok"}))]
        for prefix in ("", "/episodes/{episode}"):
            routes.append(Route(f"{prefix}/v1/models", self._models))
            routes += [Route(prefix + path, handler, methods=["POST"]) for path, handler in posts.items()]
        return routes

    def _authenticate(self, http: Request) -> Caller:
        """Checks the episode's secret, or the API key in OpenAI's header or in Anthropic's."""
        if secret := http.path_params.get("episode"):
            if secret not in self._episodes:
                raise ApiError("This episode has ended, or never existed.", status=404)
            return self._episodes[secret]
        if key := self._config.api_key:
            headers = {"authorization": f"Bearer {key}", "x-api-key": key}
            given = [(http.headers.get(name, "").encode(), right.encode()) for name, right in headers.items()]
            if not any(secrets.compare_digest(*pair) for pair in given):
                raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return self._outsiders

    async def _models(self, http: Request) -> Response:
        caller = self._authenticate(http)
        model = {"id": caller.model_name, "object": "model", "created": 0, "owned_by": "baton"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": caller.prompter.chat.max_context}]})

    async def _count(self, count: Callable[[bytes, Caller], Json], http: Request) -> Response:
        caller = self._authenticate(http)
        return JSONResponse(count(await _read_body(http), caller))

    async def _reply(self, kind: type[Api], http: Request) -> Response:
        caller = self._authenticate(http)
        api = kind(await _read_body(http), caller)
        exchange = Exchange(api.ask, caller, self._engine)
        if api.ask.body.stream:
            return StreamingResponse(_stream(api, exchange), media_type="text/event-stream")
        return JSONResponse(api.whole(await _unless_disconnected(http, asyncio.create_task(exchange.turns()))))


async def _stream(api: Api, exchange: Exchange) -> AsyncIterator[str]:
    try:
        async with aclosing(exchange.stream()) as progress:
            async for event in api.events(exchange.contexts, progress):
                yield api.encode(event)
    except EngineError as error:
        yield api.encode(api.failure(ApiError(str(error), status=503)))
    yield api.end_of_stream


async def _read_body(http: Request) -> bytes:
    """Reads on past the limit, because a client that is cut off while sending never sees the refusal.

    A client may send each reply back with its token ids, which grow with the square of the turns. Those do not count.
    """
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BYTES_WITH_ECHOES:
            break
    if MAX_BODY_BYTES < len(body) <= MAX_BYTES_WITH_ECHOES:
        body = bytearray(_ECHOED.sub(rb"\1", body, count=3 * MAX_MESSAGES))
    if len(body) > MAX_BODY_BYTES:
        raise ApiError(f"A request may be at most {MAX_BODY_BYTES >> 20} MiB.", status=413)
    return bytes(body)


async def _unless_disconnected(http: Request, work: asyncio.Future[list[Turn]]) -> list[Turn]:
    gone = asyncio.ensure_future(http.receive())  # after the body, the only message left is the disconnection
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        gone.cancel()


def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError(str(error), status=503 if isinstance(error, EngineError) else 499)
    is_anthropic = "/v1/messages" in http.scope["path"]
    return JSONResponse(messages.error_body(error) if is_anthropic else error.body, error.status)
