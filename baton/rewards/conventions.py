"""What a reward can ask for, under Baton's own calling convention and under TRL's and verl's."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from baton.models.text.thinking import split_thinking
from baton.types import Episode, GroupRequest, Transcript

Played = Sequence[tuple[Episode, Transcript]]  # finished episodes
Offer = dict[str, Callable[[GroupRequest, Played], Any]]  # a value is worked out only if it is asked for


def _prompt_and_completion(request: GroupRequest, transcript: Transcript) -> tuple[Any, Any]:
    """The prompt and the completion: text for a text prompt, and otherwise messages, as the model saw them."""
    if isinstance(request.prompt, str):
        return request.prompt, transcript.text
    replies = [i for i, message in enumerate(transcript.messages) if message["role"] == "assistant"]
    own = replies[sum(message["role"] == "assistant" for message in request.prompt) :]
    start = own[0] if own else -1
    return transcript.messages[:start], transcript.messages[start:]


def _sampled_ids(transcript: Transcript) -> list[int]:
    return [token for sequence in transcript.sequences for token in sequence.token_ids[sequence.loss_mask > 0].tolist()]


def ground_truth_path(row: dict[str, Any]) -> str:
    return "ground_truth" if "ground_truth" in row else "reward_model.ground_truth"


def lookup(row: dict[str, Any], path: str) -> Any:
    """A column, or with dots a field inside one. Raises KeyError, with the path, if the row lacks it."""
    value: Any = row
    for name in [path] if path in row else path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise KeyError(path)
        value = value[name]
    return value


def extra_info(row: dict[str, Any]) -> dict[str, Any]:
    """verl's column, which may have been saved as JSON text. Raises ValueError if it is not an object."""
    info = row.get("extra_info") or {}
    info = json.loads(info) if isinstance(info, str) else info
    if not isinstance(info, dict):
        raise ValueError(f"got {info!r:.60}")
    return info


def _ground_truth(row: dict[str, Any]) -> Any:
    with suppress(KeyError):  # such rows were refused earlier if a reward requires it
        return lookup(row, ground_truth_path(row))


COLUMN_WINS = ("final_text", "thinking_text")  # a data column of such a name is passed instead


@dataclass(frozen=True)
class Convention:
    """A calling convention: the parameters that a reward may ask for, and how to compute each."""

    offer: Offer  # these names win over a column's, except for those in COLUMN_WINS
    takes_group: bool = False  # one call for a whole group, with each column as a list


OWN = Convention(
    {
        "completion": lambda _, played: played[0][1].text,
        "final_text": lambda _, played: split_thinking(played[0][1].text)[1],
        "thinking_text": lambda _, played: split_thinking(played[0][1].text)[0],
        "prompt": lambda request, _: request.prompt,
        "finish_reason": lambda _, played: played[0][0].finish_reason,
        "episode": lambda _, played: played[0][0].as_json(played[0][1]),
        "row": lambda request, _: request.data,
    }
)
TRL = Convention(
    {
        "completions": lambda request, played: [
            _prompt_and_completion(request, transcript)[1] for _, transcript in played
        ],
        "prompts": lambda request, played: [_prompt_and_completion(request, transcript)[0] for _, transcript in played],
        "completion_ids": lambda _, played: [_sampled_ids(transcript) for _, transcript in played],
        "trainer_state": lambda request, _: SimpleNamespace(global_step=max(request.step - 1, 0)),
    },
    takes_group=True,
)
VERL = Convention(
    {
        "solution_str": OWN.offer["completion"],
        "data_source": lambda request, _: request.data.get("data_source"),
        "ground_truth": lambda request, _: _ground_truth(request.data),
        "extra_info": lambda request, played: extra_info(request.data) | {"num_turns": played[0][0].turns},
    }
)


def _for_each(find: Callable[[GroupRequest, Played], Any]) -> Callable[[GroupRequest, Played], list[Any]]:
    return lambda request, played: [find(request, [pair]) for pair in played]


VERL_BATCH = Convention({f"{name}s": _for_each(find) for name, find in VERL.offer.items()}, takes_group=True)


def convention_for(parameters: Sequence[str]) -> Convention:
    if "solution_strs" in parameters:
        return VERL_BATCH
    batched = "completion" not in parameters and {"prompts", "completion_ids", "environments"} & set(parameters)
    if "completions" in parameters or batched:
        return TRL
    return VERL if "solution_str" in parameters else OWN
