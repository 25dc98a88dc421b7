"""Rewriting a conversation's calls and results for a template that cannot render them as they are.

Each function returns new messages, and leaves the ones that it is given alone.
"""

import json
from itertools import count

from baton.models.text.thinking import REASONING_KEYS, reasoning_of
from baton.models.text.tool_calls.forms import Form
from baton.models.text.tool_calls.reading import PORTABLE_ID
from baton.types import Message


def with_paired_results(messages: list[Message], portable_ids: bool) -> list[Message]:
    """Gives each call an id of its own, and each result the id and the name of the call that it answers."""
    numbers = count()
    paired = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls") or []
        answered = _answered_calls(message, results)
        renamed = []
        taken = {""}
        for call in calls:
            given = str(call.get("id") or "")
            is_usable = given not in taken and (not portable_ids or PORTABLE_ID.fullmatch(given))
            taken.add(given)
            renamed.append(call if is_usable else call | {"id": f"call{next(numbers):05d}"})
        paired.append(message | {"tool_calls": renamed} if calls else message)
        for result, i in zip(results, answered):
            paired.append({"name": calls[i]["function"]["name"]} | result | {"tool_call_id": renamed[i]["id"]})
        paired += results[len(answered) :]
    return paired


def with_one_call_each(messages: list[Message]) -> list[Message]:
    """Makes a turn of each call, followed by its result. The first keeps the reply's text and thinking."""
    split = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls") or []
        if len(calls) < 2:
            split += [message, *results]
            continue
        answered = _answered_calls(message, results)
        for i, call in enumerate(calls):
            split.append((message if i == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]})
            split += [result for result, place in zip(results, answered) if place == i]
        split += results[len(answered) :]
    return split


def with_loose_results_as(role: str | None, messages: list[Message]) -> list[Message]:
    """Gives `role` to the results that follow no `tool_calls`.

    With no role they are the user's text, in one turn with any that stands next to them, so that roles alternate.
    """
    changed: list[Message] = []
    after_calls = False
    after_result = False
    for message in messages:
        is_loose = message["role"] == "tool" and not after_calls
        if message["role"] != "tool":
            after_calls = bool(message.get("tool_calls"))
        if is_loose and role:
            message = message | {"role": role}
        elif is_loose:
            message = {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        if (is_loose or after_result) and changed and changed[-1]["role"] == message["role"] == "user":
            changed[-1] = changed[-1] | {"content": f"{changed[-1]['content']}\n{message['content']}"}
        else:
            changed.append(message)
        after_result = is_loose
    return changed


def with_calls_as_text(message: Message, form: Form) -> Message:
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": (message.get("content") or "") + form.write(calls)} if calls else message


def with_arguments_as_text(message: Message) -> Message:
    def spelled(function: Message) -> Message:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": spelled(call["function"])} for call in message.get("tool_calls") or []]
    return message | {"tool_calls": calls} if calls else message


def with_remark_as_thinking(message: Message) -> Message:
    """For a template in which only thinking can come before a call."""
    if not message.get("tool_calls") or not message.get("content"):
        return message
    thinking = "\n".join(filter(None, [reasoning_of(message), message["content"]]))
    return message | dict.fromkeys(REASONING_KEYS, thinking) | {"content": ""}


def _with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups and groups[-1][0].get("tool_calls"):
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _answered_calls(message: Message, results: list[Message]) -> list[int]:
    """The index of the call that each result answers: by their ids if those all match, and otherwise in order."""
    calls = message.get("tool_calls") or []
    places = {call.get("id"): i for i, call in enumerate(calls) if call.get("id")}
    if len(places) == len(calls) and all(result.get("tool_call_id") in places for result in results):
        return [places[result["tool_call_id"]] for result in results]
    return list(range(min(len(calls), len(results))))
