"""Laying out the episodes of the groups that the page shows."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile
from pathlib import Path

from tokenizers import Tokenizer

from baton.report import choosing
from baton.report.choosing import Wanted, rewards_differ, why_dropped
from baton.report.reading import Record, SavedRun, spread
from baton.report.tokens import split
from baton.types import NOT_SAMPLED

_MAX_EPISODES = 8  # of a group
_MAX_SEQUENCES = 4  # of an episode
_MAX_TOKENS = 500  # of an episode, or of a prompt
_MAX_CHARACTERS = 6000  # the same, in its messages or in very long tokens
_MAX_MESSAGES = 40


@dataclass
class Segment:
    """Text that is drawn in one style."""

    kind: str  # `trained`, `context` or `gap`
    text: str
    tokens: int = 0
    probability: float | None = None  # known for sampled tokens only


@dataclass
class Card:
    """One episode, as the page shows it."""

    episode: Record
    segments: list[Segment]
    left_out: str | None  # why the update did not use it

    @property
    def is_given(self) -> bool:
        return _is_given(self.episode)

    @property
    def advantage(self) -> float | None:
        """None where no advantage steered the update, as in supervised training."""
        value = self.episode.get("advantage")
        if not isinstance(value, int | float) or (not value and self.episode["reward"] is None):
            return None
        return value

    @property
    def colour(self) -> str:
        """A class of the style sheet."""
        if self.left_out:
            return "out"
        if self.advantage is None:
            return "trained"
        if self.advantage == 0:
            return "level"
        return "up" if self.advantage > 0 else "down"


@dataclass
class Group:
    number: int
    task: str | None
    row: int | None
    size: int
    dropped: str | None  # set if none of its episodes was trained on
    prompt: list[Segment]  # what all of its episodes begin with
    cards: list[Card]

    @property
    def episodes(self) -> list[Record]:
        return [card.episode for card in self.cards]

    @property
    def rewards_differ(self) -> bool:
        return rewards_differ(self.episodes)


def sampled_groups(run: SavedRun, tokenizer: Tokenizer | None, wanted: Wanted) -> dict[int, list[Group]]:
    """By step, the newest first."""
    found = {}
    shown: set[tuple[str, str]] = set()
    for name in choosing.episode_files(run, wanted):
        step = int(Path(name).stem)
        try:
            groups = choosing.read_groups(run, name, wanted)
            rewards = [episode["reward"] for members in groups for episode in members]
            has_rewards = step in run.metrics.get("reward/mean", {}) or any(reward is not None for reward in rewards)
            if chosen := choosing.worth_showing(groups, shown):
                found[step] = [_group(run, members, wanted, tokenizer, has_rewards) for members in chosen]
        except (LookupError, TypeError, OverflowError):
            run.notes.append(f"{name} is damaged, and is left out.")
        if len(found) == choosing.MAX_STEPS:
            break
    return dict(sorted(found.items(), reverse=True))


def _is_given(episode: Record) -> bool:
    """Whether its trained tokens came from data and not from the sampler."""
    return any(NOT_SAMPLED in sequence["versions"] for sequence in episode["sequences"])


def _group(
    run: SavedRun, members: list[Record], wanted: Wanted, tokenizer: Tokenizer | None, has_rewards: bool
) -> Group:
    def rank(episode: Record) -> tuple[bool, float]:
        """Trained episodes come first, and within those the best."""
        return bool(episode.get("dropped")), math.inf if episode["reward"] is None else -episode["reward"]

    ranked = sorted(filter(wanted.matches, members), key=rank)
    shown = spread(ranked, _MAX_EPISODES)
    for episode in ranked:
        if episode.get("ending") not in [other.get("ending") for other in shown]:
            shown.append(episode)
    shown.sort(key=rank)
    prompt, bodies = _by_token(shown, tokenizer) if tokenizer else _by_message(shown)
    cards = [
        Card(episode, _clipped(body), _left_out(run, episode, has_rewards)) for episode, body in zip(shown, bodies)
    ]
    first = members[0]
    return Group(
        first["group"], first.get("task"), first["row"], len(members), why_dropped(members), _clipped(prompt), cards
    )


def _left_out(run: SavedRun, episode: Record, has_rewards: bool) -> str | None:
    if episode.get("dropped"):
        return f"dropped: {episode['dropped']}"
    needs_reward = has_rewards and not _is_given(episode)
    if episode["reward"] is None and not episode.get("advantage") and (needs_reward or episode.get("error")):
        return "unscored"
    return "cut off" if run.setting("algorithm.mask_truncated") and episode["finish_reason"] == "length" else None


def _by_token(episodes: list[Record], tokenizer: Tokenizer) -> tuple[list[Segment], list[list[Segment]]]:
    firsts = [episode["sequences"][0] for episode in episodes if episode["sequences"]]
    prompts = [first["token_ids"][: _index_or_end(first["loss_mask"], 1)] for first in firsts]
    shared = _common_length(prompts)
    bodies = []
    for episode in episodes:
        sequences = episode["sequences"][:_MAX_SEQUENCES]
        body = []
        for i, sequence in enumerate(sequences):
            if i > 0:
                body.append(Segment("gap", f"sequence {i + 1}: the history was rewritten"))
            span = range(0 if i else shared, len(sequence["token_ids"]))
            body += _segments(tokenizer, sequence, span, _MAX_TOKENS // len(sequences))
        if more := len(episode["sequences"]) - len(sequences):
            body.append(Segment("gap", f"{more:,} more sequences"))
        bodies.append(body)
    return list(_segments(tokenizer, firsts[0], range(shared), _MAX_TOKENS)) if firsts else [], bodies


def _segments(tokenizer: Tokenizer, sequence: Record, span: range, most: int) -> Iterator[Segment]:
    """Long observations lose their middles first, so that they do not crowd out the model's turns."""
    ids, mask = sequence["token_ids"], sequence["loss_mask"]
    visible = list(span)
    if len(span) > most and any(mask[span.start : span.stop]):
        runs = [(trained, list(run)) for trained, run in groupby(span, mask.__getitem__)]
        visible = [at for trained, run in runs for at in (run if trained else _ends(run, most // 8))]
    shown = set(_ends(visible, most))
    for (is_shown, trained), positions in groupby(span, lambda at: (at in shown, at in shown and mask[at])):
        run = list(positions)
        if not is_shown:
            yield Segment("gap", f"{len(run):,} tokens not shown")
            continue
        tokens = split(tokenizer, ids, run[0], run[-1] + 1)
        if not trained:
            yield Segment("context", "".join(text for _, text in tokens))
            continue
        for places, text in tokens:
            if sequence["versions"][places[0]] == NOT_SAMPLED:
                yield Segment("trained", text)
            else:
                yield Segment("trained", text, len(places), math.exp(sum(sequence["logprobs"][at] for at in places)))


def _by_message(episodes: list[Record]) -> tuple[list[Segment], list[list[Segment]]]:
    """Without a tokenizer. The model's turns are the last of the assistant's messages: a prompt may have others."""
    conversations = []
    for episode in episodes:
        replies = [i for i, message in enumerate(episode["messages"]) if message["role"] == "assistant"]
        own = set(replies[-episode["turns"] :])
        conversation = []
        for i, message in enumerate(episode["messages"]):
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or []]
            text = "\n".join([str(message.get("content") or ""), *calls])
            conversation.append(("trained", f"{text}\n") if i in own else ("context", f"{message['role']}: {text}\n"))
        conversations.append(conversation)
    prompts = [
        conversation[: _index_or_end([kind for kind, _ in conversation], "trained")]
        for conversation in conversations
        if conversation
    ]
    shared = _common_length(prompts)

    def segments(conversation: list[tuple[str, str]]) -> list[Segment]:
        shown = [Segment(*message) for message in conversation[:_MAX_MESSAGES]]
        if len(conversation) > _MAX_MESSAGES:
            shown.append(Segment("gap", f"{len(conversation) - _MAX_MESSAGES:,} more messages"))
        return shown

    return segments(max(conversations, key=len)[:shared]), [
        segments(conversation[shared:]) for conversation in conversations
    ]


def _clipped(segments: list[Segment]) -> list[Segment]:
    left = _MAX_CHARACTERS
    for i, segment in enumerate(segments):
        if len(segment.text) > left:
            return [*segments[:i], Segment(segment.kind, segment.text[:left]), Segment("gap", "the rest is not shown")]
        left -= len(segment.text)
    return segments


def _ends(positions: list[int], most: int) -> list[int]:
    return positions if len(positions) <= most else positions[: most // 2] + positions[-(most // 2) :]


def _index_or_end(items: list, wanted: object) -> int:
    return items.index(wanted) if wanted in items else len(items)


def _common_length(lists: list[list]) -> int:
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*lists)))
