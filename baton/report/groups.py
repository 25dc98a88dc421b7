"""Choosing a bounded sample of a run's groups, and laying out their episodes."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice, takewhile

from tokenizers import Tokenizer

from baton.report.reading import Record, SavedRun, spread
from baton.report.tokens import split

_MAX_STEPS, _MAX_GROUPS, _MAX_EPISODES, _MAX_SEQUENCES = 5, 3, 8, 4
_GROUPS_READ, _BYTES_READ = 16, 16 << 20  # from the start of each file
_MAX_TOKENS = 500  # of an episode, or of a prompt
_MAX_CHARACTERS = 6000  # the same, in its messages or in very long tokens
_MAX_MESSAGES = 40


@dataclass
class Piece:
    kind: str  # `sampled`, `given` or `gap`
    text: str
    tokens: int = 0  # these two are known for sampled tokens only
    probability: float = 0.0


@dataclass
class Card:
    episode: Record
    pieces: list[Piece]
    left_out: str | None  # why the update did not use it


@dataclass
class Group:
    number: int
    row: int
    size: int
    dropped: str | None
    prompt: list[Piece]  # what all of its episodes begin with
    cards: list[Card]

    @property
    def varies(self) -> bool:
        return _rewards_differ([card.episode for card in self.cards])


def sampled_groups(run: SavedRun, tokenizer: Tokenizer | None) -> dict[int, list[Group]]:
    """By step, the newest first."""
    files = [file for file in run.path.glob("episodes/*.jsonl") if file.stem.isdecimal()]
    found = {}
    for file in spread(sorted(files, key=lambda file: -int(file.stem)), _MAX_STEPS):
        name = f"episodes/{file.name}"
        try:
            lines = groupby(run.records(name, _BYTES_READ), lambda episode: episode["group"])
            chosen = _most_telling([list(members) for _, members in islice(lines, _GROUPS_READ)])
            if chosen:
                found[int(file.stem)] = [_group(run, members, tokenizer) for members in chosen]
            else:
                run.notes.append(f"{name} has no whole episode in its first {_BYTES_READ >> 20} MiB.")
        except (LookupError, TypeError, OverflowError):
            run.notes.append(f"{name} is damaged, and is left out.")
    return found


def _most_telling(groups: list[list[Record]]) -> list[list[Record]]:
    """Groups whose rewards differ come first, since the model learns from those. A dropped one ends the list."""
    ranked = sorted(groups, key=_rewards_differ, reverse=True)
    dropped = [members for members in ranked if members[0].get("dropped")]
    kept = [members for members in ranked if not members[0].get("dropped")]
    return (kept[: _MAX_GROUPS - bool(dropped)] + dropped)[:_MAX_GROUPS]


def _rewards_differ(episodes: list[Record]) -> bool:
    return len({episode["reward"] for episode in episodes} - {None}) > 1


def _group(run: SavedRun, members: list[Record], tokenizer: Tokenizer | None) -> Group:
    ranked = sorted(members, key=lambda episode: math.inf if episode["reward"] is None else -episode["reward"])
    shown, first = spread(ranked, _MAX_EPISODES), members[0]
    prompt, bodies = _by_token(shown, tokenizer) if tokenizer else _by_message(shown)
    cards = [Card(episode, _clipped(body), _left_out(run, episode)) for episode, body in zip(shown, bodies)]
    return Group(first["group"], first["row"], len(members), first.get("dropped"), _clipped(prompt), cards)


def _left_out(run: SavedRun, episode: Record) -> str | None:
    if episode.get("dropped"):
        return f"dropped: {episode['dropped']}"
    if episode["reward"] is None:
        return "unscored"
    return "cut off" if run.setting("algorithm.mask_truncated") and episode["finish_reason"] == "length" else None


def _by_token(episodes: list[Record], tokenizer: Tokenizer) -> tuple[list[Piece], list[list[Piece]]]:
    firsts = [episode["sequences"][0] for episode in episodes if episode["sequences"]]
    shared = _common_length([s["token_ids"][: [*s["loss_mask"], 1].index(1)] for s in firsts])
    bodies = []
    for episode in episodes:
        sequences, body = episode["sequences"][:_MAX_SEQUENCES], []
        for i, sequence in enumerate(sequences):
            body += [Piece("gap", f"sequence {i + 1}: the history was rewritten")] * bool(i)
            span = range(0 if i else shared, len(sequence["token_ids"]))
            body += _pieces(tokenizer, sequence, span, _MAX_TOKENS // len(sequences))
        if more := len(episode["sequences"]) - len(sequences):
            body.append(Piece("gap", f"{more:,} more sequences"))
        bodies.append(body)
    return list(_pieces(tokenizer, firsts[0], range(shared), _MAX_TOKENS)) if firsts else [], bodies


def _pieces(tokenizer: Tokenizer, sequence: Record, span: range, most: int) -> Iterator[Piece]:
    """Long observations lose their middles first, so that they do not crowd out the model's turns."""
    ids, mask, visible = sequence["token_ids"], sequence["loss_mask"], list(span)
    if len(span) > most and any(mask[span.start : span.stop]):
        runs = [(sampled, list(run)) for sampled, run in groupby(span, mask.__getitem__)]
        visible = [at for sampled, run in runs for at in (run if sampled else _ends(run, most // 8))]
    shown = set(_ends(visible, most))
    for (is_shown, sampled), positions in groupby(span, lambda at: (at in shown, at in shown and mask[at])):
        run = list(positions)
        if not is_shown:
            yield Piece("gap", f"{len(run):,} tokens not shown")
            continue
        tokens = split(tokenizer, ids, run[0], run[-1] + 1)
        if not sampled:
            yield Piece("given", "".join(text for _, text in tokens))
            continue
        for places, text in tokens:
            yield Piece("sampled", text, len(places), math.exp(sum(sequence["logprobs"][at] for at in places)))


def _by_message(episodes: list[Record]) -> tuple[list[Piece], list[list[Piece]]]:
    """Without a tokenizer. The model's turns are the last of the assistant's messages: a prompt may have others."""
    talks = []
    for episode in episodes:
        replies = [i for i, message in enumerate(episode["messages"]) if message["role"] == "assistant"]
        own, talk = set(replies[-episode["turns"] :]), []
        for i, message in enumerate(episode["messages"]):
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or []]
            text = "\n".join([str(message.get("content") or ""), *calls])
            talk.append(("sampled", f"{text}\n") if i in own else ("given", f"{message['role']}: {text}\n"))
        talks.append(talk)
    shared = _common_length(
        [talk[: [*(kind for kind, _ in talk), "sampled"].index("sampled")] for talk in talks if talk]
    )

    def pieces(talk: list[tuple[str, str]]) -> list[Piece]:
        more = [Piece("gap", f"{len(talk) - _MAX_MESSAGES:,} more messages")] * (len(talk) > _MAX_MESSAGES)
        return [Piece(*message) for message in talk[:_MAX_MESSAGES]] + more

    return pieces(max(talks, key=len)[:shared]), [pieces(talk[shared:]) for talk in talks]


def _clipped(pieces: list[Piece]) -> list[Piece]:
    left = _MAX_CHARACTERS
    for i, piece in enumerate(pieces):
        if len(piece.text) > left:
            return [*pieces[:i], Piece(piece.kind, piece.text[:left]), Piece("gap", "the rest is not shown")]
        left -= len(piece.text)
    return pieces


def _ends(positions: list[int], most: int) -> list[int]:
    return positions if len(positions) <= most else positions[: most // 2] + positions[-(most // 2) :]


def _common_length(lists: list[list]) -> int:
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*lists)))
