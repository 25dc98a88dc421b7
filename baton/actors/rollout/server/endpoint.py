"""A replica's OpenAI-compatible HTTP server. Only this module imports the web stack.

Requests under /v1 are answered and forgotten. Requests under /episodes/<secret>/v1 are the turns of that episode.
"""

from __future__ import annotations

import asyncio
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from baton.actors.rollout.engines.interface import Engine, EngineError, Token
from baton.actors.rollout.episodes.conversation import Conversation, room_after
from baton.actors.rollout.episodes.prompting import Context, ContextFull, Prompter, Turn
from baton.actors.rollout.server import openai_api as api
from baton.actors.rollout.server.openai_api import ApiError, ChatRequest
from baton.config.schema import RolloutConfig
from baton.errors import one_line

MAX_BODY_BYTES = 8 << 20
_SHUTDOWN_SECONDS = 2


class Endpoint:
    """Serves a replica's engine over HTTP, on the replica's own event loop."""

    def __init__(self, config: RolloutConfig, model_name: str, engine: Engine, prompter: Prompter) -> None:
        self._config = config
        self._engine = engine
        self._prompter = prompter
        self._model_name = model_name
        self._episodes: dict[str, Conversation] = {}

    async def start(self, node_address: str) -> str:
        """Binds a free port, and returns the base URL once requests are being answered."""
        host = self._config.http_host
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        in_url = f"[{host}]" if ":" in host else host
        public = node_address if host in ("0.0.0.0", "::") else in_url
        self._root = f"http://{public}:{listener.getsockname()[1]}"
        routes = [Route("/healthz", lambda _: JSONResponse({"status": "ok"}))]
        for prefix in ("", "/episodes/{episode}"):
            routes += [
                Route(f"{prefix}/v1/chat/completions", self._chat, methods=["POST"]),
                Route(f"{prefix}/v1/models", self._models),
                Route(f"{prefix}/tokenize", self._tokenize, methods=["POST"]),
            ]
        failures = (ApiError, HTTPException, EngineError, ClientDisconnect)
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _error_response))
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
        """An agent's connection settings. The secret in the URL authenticates it, until the episode ends."""
        secret = secrets.token_urlsafe(18)
        self._episodes[secret] = conversation
        try:
            yield {
                "base_url": f"{self._root}/episodes/{secret}/v1",
                "model": self._model_name,
                "api_key": secret,
            }
        finally:
            del self._episodes[secret]

    def _authenticate(self, http: Request) -> Conversation | None:
        """Checks the episode's secret or the API key. Returns the episode that the request is a turn of, if any."""
        if secret := http.path_params.get("episode"):
            if secret not in self._episodes:
                raise ApiError("This episode has ended, or never existed.", status=404)
            return self._episodes[secret]
        key = self._config.api_key
        given = http.headers.get("authorization", "")
        if key and not secrets.compare_digest(given.encode(), f"Bearer {key}".encode()):
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return None

    async def _models(self, http: Request) -> Response:
        self._authenticate(http)
        model = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "baton"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": self._prompter.chat.max_context}]})

    async def _tokenize(self, http: Request) -> Response:
        episode = self._authenticate(http)
        request = api.parse_request(api.TokenizeRequest, await _read_body(http))
        if (request.prompt is None) == (not request.messages):
            raise ApiError("Send either prompt or messages.", "messages")
        with self._as_api_errors(request, None):
            if request.prompt is None:
                ids = self._context(request, episode, reply=request.add_generation_prompt).ids
            else:
                ids = self._prompter.text_ids(
                    request.prompt, request.required_prefix_token_ids, request.add_special_tokens
                )
        return JSONResponse({"tokens": ids, "count": len(ids), "max_model_len": self._prompter.chat.max_context})

    def _context(self, request: api.PromptRequest, episode: Conversation | None, **options: Any) -> Context:
        messages = [message.for_template() for message in request.messages]
        earlier = episode.turns if episode else []
        options = (request.chat_template_kwargs or {}) | options
        return self._prompter.context(
            messages, request.tools or [], earlier, request.required_prefix_token_ids, **options
        )

    @contextmanager
    def _as_api_errors(self, request: api.PromptRequest, episode: Conversation | None) -> Iterator[None]:
        vocabulary = self._prompter.chat.model_config.vocab_size
        if max(request.required_prefix_token_ids or [0]) >= vocabulary:
            raise ApiError(f"Token ids must be below {vocabulary}.", "required_prefix_token_ids")
        try:
            if len(request.required_prefix_token_ids or []) > (limit := self._prompter.chat.max_context):
                raise ContextFull(f"required_prefix_token_ids is longer than the context, which holds {limit}.")
            yield
        except ContextFull as error:
            if episode:
                episode.ending = "context_full"
            raise ApiError(str(error), "messages", code="context_length_exceeded") from None
        except Exception as error:  # a chat template may raise anything for messages that it cannot render
            raise ApiError(f"The messages cannot be made into a prompt. {one_line(error)}", "messages") from None

    def _count_turn(self, episode: Conversation, context: Context, replies: int) -> None:
        rollout = self._config
        roles = [message["role"] for message in context.messages]
        observations = context.messages[len(roles) - roles[::-1].index("assistant") :] if "assistant" in roles else []
        if replies > rollout.max_turns:  # no episode could allow it, so it is the agent's mistake and not an ending
            raise ApiError(f"Each of the n replies is a turn, and rollout.max_turns is {rollout.max_turns}.", "n")
        if episode.requests + replies > rollout.max_turns:
            episode.ending = "max_turns"
            raise ApiError(f"This episode has had its rollout.max_turns ({rollout.max_turns}).", code="max_turns")
        if episode.turns and self._prompter.too_long(observations, rollout.max_observation_tokens):
            episode.ending = "long_observation"
            raise ApiError(
                "The new messages exceed rollout.max_observation_tokens.", "messages", code="long_observation"
            )
        episode.requests += replies
        episode.ending = None

    async def _chat(self, http: Request) -> Response:
        episode = self._authenticate(http)
        rollout = self._config
        request = api.parse_request(ChatRequest, await _read_body(http))
        request.check_on_policy(rollout.temperature, *([episode.temperature] if episode else []))
        with self._as_api_errors(request, episode):
            context = self._context(request, episode)
            room_after(context, self._prompter.chat)
        if not context.ids:
            raise ApiError("The prompt is empty.", "messages")
        limit = request.max_completion_tokens or request.max_tokens or rollout.max_new_tokens
        if episode:  # its seed is the run's: an agent's own would make a whole group identical
            self._count_turn(episode, context, request.n or 1)
            limit = min(limit, rollout.max_new_tokens)
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
        conversation = episode or Conversation(
            self._engine, self._prompter, (seed,), rollout.temperature, keep_cache=True
        )
        stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
        reply = partial(
            conversation.reply, context, limit, stop, request.top_logprobs or 0, request.tool_choice != "none"
        )
        common_fields = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self._model_name,
        }
        if request.stream:
            return StreamingResponse(self._stream(request, reply, common_fields), media_type="text/event-stream")
        turns = await _unless_disconnected(http, asyncio.gather(*(reply() for _ in range(request.n or 1))))
        choices = [
            {
                "index": index,
                "message": api.reply_message(turn),
                "logprobs": api.logprobs(request, turn.tokens, self._prompter.chat),
                "finish_reason": api.finish_reason(turn),
            }
            for index, turn in enumerate(turns)
        ]
        return JSONResponse(
            common_fields | {"object": "chat.completion", "choices": choices, "usage": api.usage(turns)}
        )

    async def _stream(
        self, request: ChatRequest, reply: Callable[..., Awaitable[Turn]], common_fields: dict[str, Any]
    ) -> AsyncIterator[str]:
        choices: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

        async def play(index: int) -> Turn:
            sent = {"content": 0, "reasoning_content": 0}  # characters

            def unsent(message: dict[str, Any]) -> dict[str, str]:
                new = {key: text for key, count in sent.items() if (text := message.get(key, "")[count:])}
                for key, text in new.items():
                    sent[key] += len(text)
                return {"content": ""} | new

            def on_token(token: Token, settled: dict[str, str]) -> None:
                logprobs = api.logprobs(request, [token], self._prompter.chat)
                delta = unsent(settled)
                if logprobs or any(delta.values()):
                    choices.put_nowait({"index": index, "delta": delta, "logprobs": logprobs})

            choices.put_nowait({"index": index, "delta": {"role": "assistant", "content": ""}})
            turn = await reply(on_token=on_token)
            rest = {key: value for key, value in api.reply_message(turn).items() if key not in sent}
            delta = rest | unsent(turn.message)
            del delta["role"]
            choices.put_nowait({"index": index, "delta": delta, "finish_reason": api.finish_reason(turn)})
            return turn

        def event(**fields: Any) -> str:
            return f"data: {json.dumps(common_fields | {'object': 'chat.completion.chunk'} | fields)}\n\n"

        playing = asyncio.gather(*map(play, range(request.n or 1)))
        playing.add_done_callback(lambda _: choices.put_nowait(None))
        try:
            while choice := await choices.get():
                yield event(choices=[{"logprobs": None, "finish_reason": None} | choice])
            turns = playing.result()
            if request.stream_options and request.stream_options.include_usage:
                yield event(choices=[], usage=api.usage(turns))
        except EngineError as error:
            yield event(**ApiError(str(error), status=503).body)
        finally:
            playing.cancel()
        yield "data: [DONE]\n\n"


async def _read_body(http: Request) -> bytes:
    """Reads on for a while past the limit, because a client that is cut off while sending never sees the refusal."""
    parts = []
    size = 0
    async for part in http.stream():
        size += len(part)
        if size <= MAX_BODY_BYTES:
            parts.append(part)
        elif size > 8 * MAX_BODY_BYTES:
            break
    if size > MAX_BODY_BYTES:
        raise ApiError(f"A request may be at most {MAX_BODY_BYTES >> 20} MiB.", status=413)
    return b"".join(parts)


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


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError(str(error), status=503 if isinstance(error, EngineError) else 499)
    return JSONResponse(error.body, error.status)
