"""Multi-turn episodes as MLflow traces. Imported only once there is one to send.

`MlflowClient.start_trace` and `mlflow.start_span` export to the process's global tracking URI, whatever the client's,
and swallow errors. That URI belongs to the user's program, and the logger must see an outage to try again. So each
trace is built from MLflow's entities and stored through a client for the run's own URI.
"""

from __future__ import annotations

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from baton.config.secrets import without_passwords
from baton.controller.outputs.loggers.mlflow_logger import is_outage
from baton.types import Batch, Episode, Message, StepResult, Transcript

_MAX_CHARACTERS = 8000  # of one text
_MAX_SPANS = 500
_FETCH_SECONDS = 10
_TICK_NS = 1_000_000  # turns are not timed, so spans get a millisecond each, which keeps them in order

Decode = Callable[[list[int]], str]


@dataclass
class _Part:
    """What one span shows."""

    name: str
    kind: str
    inputs: Any
    outputs: Any


def sampled_traces(batch: Batch, result: StepResult, count: int, decode: Decode) -> Iterator[EpisodeTrace]:
    """Multi-turn episodes, evenly from the best to the worst. Their transcripts are fetched in the background."""
    ranked = [i for i, episode in enumerate(batch.episodes) if episode.turns > 1]
    ranked.sort(key=lambda i: math.inf if (reward := result.rewards[i]) is None else -reward)
    count = min(count, len(ranked))
    for n in range(count):
        i = ranked[n * (len(ranked) - 1) // max(count - 1, 1)]
        bundle, place = batch.transcripts[i]
        yield EpisodeTrace(batch.episodes[i], result.rewards[i], result.advantages[i], bundle.future(), place, decode)


class EpisodeTrace:
    """One episode's trace, made on the event loop and sent later from the logger's thread."""

    def __init__(
        self,
        episode: Episode,
        reward: float | None,
        advantage: float,
        bundle: Future[list[Transcript]],
        place: int,
        decode: Decode,
    ) -> None:
        """The id is fixed here, so that a second attempt does not make a second trace."""
        self._episode = episode
        self._reward = reward
        self._advantage = advantage
        self._bundle = bundle
        self._place = place
        self._decode = decode
        self._id = secrets.randbits(128)
        self._start = time.time_ns()
        self._trace_id = f"tr-{self._id:032x}"

    def send(self, uri: str, experiment: str, run_id: str) -> None:
        from mlflow.entities import AssessmentSource, Feedback, TraceInfo, TraceLocation, TraceState

        try:
            transcript = self._bundle.result(_FETCH_SECONDS)[self._place]
        except Exception:  # it was lost with its node, which the run reports
            return
        episode = self._episode
        parts = _parts(episode, transcript, self._decode)[:_MAX_SPANS]
        outcome = {name: getattr(episode, name) for name in ("ending", "scores", "extras", "dropped")}
        outcome |= {"reward": self._reward, "advantage": self._advantage, "text": transcript.text}
        source = f"group {episode.group}" if episode.row is None else f"row {episode.row}"
        root = _Part(f"step {episode.step}, {source}", "AGENT", parts[0].inputs, outcome)
        spans = [self._span(root, 0, len(parts)), *(self._span(part, i, 1) for i, part in enumerate(parts, 1))]
        scores = {f"scores/{name}".replace(".", "_"): score for name, score in episode.scores.items()}
        identity = {name: getattr(episode, name) for name in ("step", "row", "group", "index", "ending")}
        tags = {name: str(value) for name, value in identity.items() if value is not None}
        info = TraceInfo(
            trace_id=self._trace_id,
            trace_location=TraceLocation.from_experiment_id(experiment),
            request_time=self._start // 1_000_000,
            execution_duration=len(parts),
            state=TraceState.ERROR if episode.error else TraceState.OK,
            request_preview=str(root.inputs["messages"][-1].get("content"))[-900:],
            response_preview=transcript.text[:900],
            trace_metadata={"mlflow.sourceRun": run_id, "mlflow.trace_schema.version": "3"},
            tags=tags | {"mlflow.traceName": root.name},
            assessments=[
                Feedback(name=name, value=value, source=AssessmentSource("CODE", "baton"), trace_id=self._trace_id)
                for name, value in ({"reward": self._reward} | scores).items()
                if value is not None
            ],
        )
        _store(uri, experiment, info, spans)

    def _span(self, part: _Part, number: int, ticks: int) -> Any:
        """Number 0 is the root."""
        from mlflow.entities import Span
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import ReadableSpan
        from opentelemetry.trace import SpanContext, Status, StatusCode

        values = {"traceRequestId": self._trace_id, "spanType": part.kind}
        values |= {"spanInputs": _shortened(part.inputs), "spanOutputs": _shortened(part.outputs)}
        start = self._start + max(number - 1, 0) * _TICK_NS
        status = Status(StatusCode.OK)
        if number == 0 and self._episode.error:
            status = Status(StatusCode.ERROR, _shortened(without_passwords(self._episode.error)))
        return Span(
            ReadableSpan(
                part.name,
                SpanContext(self._id, number + 1, False),
                SpanContext(self._id, 1, False) if number else None,
                Resource.get_empty(),
                attributes={f"mlflow.{name}": json.dumps(value, default=str) for name, value in values.items()},
                status=status,
                start_time=start,
                end_time=start + ticks * _TICK_NS,
            )
        )


def _store(uri: str, experiment: str, info: Any, spans: list[Any]) -> None:
    """Spans go in the store's database if it takes them, and else among its artifacts, as MLflow itself does it."""
    from mlflow.entities import TraceData
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.tracing.client import TracingClient
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

    client = TracingClient(uri)
    try:
        if not uri.startswith("databricks"):
            client.log_spans(experiment, spans)
    except Exception as error:  # each store and version refuses in its own way
        if is_outage(error):
            raise
    tags = client.start_trace(info).tags
    if tags.get("mlflow.trace.spansLocation") != "TRACKING_STORE":
        location = add_databricks_profile_info_to_artifact_uri(tags["mlflow.artifactLocation"], uri)
        get_artifact_repository(location, tracking_uri=uri).upload_trace_data(json.dumps(TraceData(spans).to_dict()))


def _parts(episode: Episode, transcript: Transcript, decode: Decode) -> list[_Part]:
    """The model's turns are the last of the assistant's messages: the prompt may have others."""
    replies = [i for i, message in enumerate(transcript.messages) if message["role"] == "assistant"]
    if len(replies) < episode.turns or replies[-episode.turns] == 0:  # an agent has rewritten its history
        return list(_from_tokens(transcript, decode))
    return list(_from_messages(transcript.messages, replies[-episode.turns]))


def _from_messages(messages: list[Message], first: int) -> Iterator[_Part]:
    """A turn's input is what is new since the last turn."""
    new_messages = messages[:first]
    turns = 0
    calls = {}
    for message in messages[first:]:
        if message["role"] == "assistant":
            turns += 1
            calls = {call.get("id"): call["function"] for call in message.get("tool_calls") or []}
            yield _turn(turns, new_messages, message)
            new_messages = []
            continue
        new_messages.append(message)
        if message["role"] == "tool":
            call = calls.get(message.get("tool_call_id"), {})
            yield _Part(str(call.get("name", "tool"))[:200], "TOOL", call.get("arguments"), message.get("content"))
        else:
            yield _Part("observation", "TOOL", None, message.get("content"))


def _from_tokens(transcript: Transcript, decode: Decode) -> Iterator[_Part]:
    turns = 0
    for sequence in transcript.sequences:
        given = ""
        runs = groupby(zip(sequence.loss_mask.tolist(), sequence.token_ids.tolist()), lambda pair: pair[0])
        for i, (sampled, pairs) in enumerate(runs):
            text = decode([token for _, token in pairs])
            if sampled:
                turns += 1
                yield _turn(turns, [{"role": "user", "content": given}], {"role": "assistant", "content": text})
            elif i:
                yield _Part("observation", "TOOL", None, text)
            given = text


def _turn(number: int, new_messages: list[Message], reply: Message) -> _Part:
    return _Part(f"turn {number}", "CHAT_MODEL", {"messages": new_messages}, {"choices": [{"message": reply}]})


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if isinstance(value, str) and len(value) > _MAX_CHARACTERS:
        return f"{value[: _MAX_CHARACTERS // 2]} [...] {value[-_MAX_CHARACTERS // 2 :]}"
    return value
