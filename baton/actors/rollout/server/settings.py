"""What becomes of the sampling settings that a request sends."""

import json
from typing import Any

from baton.actors.rollout.episodes.conversation import Sampling
from baton.actors.rollout.server.bodies import ApiError, Body

_GREEDY_BELOW = 0.01  # dividing by a smaller temperature can overflow
# Settings that no engine here has, each with the value that leaves the distribution alone.
_PENALTIES = {"min_p": 0, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_CONSTRAINTS: dict[str, Any] = {
    "min_tokens": 0,
    "logit_bias": {},
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "structured_outputs", "bad_words")),
}


def followed(body: Body, own: Sampling, vocabulary: int) -> Sampling:
    """The request's settings, with the run's `own` for those that it leaves out."""
    _refuse_changed(body, _PENALTIES | _CONSTRAINTS)
    return _asked(body, own, vocabulary)


def ignored(body: Body, own: Sampling, vocabulary: int) -> list[str]:
    """The names of the request's settings that have no effect, when it is sampled with the run's `own`."""
    _refuse_changed(body, _CONSTRAINTS)  # an agent may rely on these for the form of a reply
    asked = _asked(body, own, vocabulary)
    return [name for name in own._fields if getattr(asked, name) != getattr(own, name)] + _changed(body, _PENALTIES)


def _asked(body: Body, own: Sampling, vocabulary: int) -> Sampling:
    temperature, top_p, top_k = own
    if body.temperature is not None and body.temperature != temperature:
        temperature = body.temperature if body.temperature >= _GREEDY_BELOW else 0.0
    if body.top_k is not None and body.top_k != top_k:
        top_k = body.top_k if 0 < body.top_k < vocabulary else None
    if body.top_p == 0:
        top_k = 1
    elif body.top_p is not None:
        top_p = body.top_p
    return Sampling(temperature, top_p, top_k)


def _changed(body: Body, neutral: dict[str, Any]) -> list[str]:
    return [name for name, value in neutral.items() if (body.model_extra or {}).get(name) not in (None, value)]


def _refuse_changed(body: Body, neutral: dict[str, Any]) -> None:
    for name in _changed(body, neutral):
        raise ApiError(
            f"Baton cannot sample with {name}. Send {name}={json.dumps(neutral[name])}, or leave it out.", name
        )
