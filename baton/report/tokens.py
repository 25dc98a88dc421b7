"""From token ids back to text, a token at a time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tokenizers import Tokenizer

from baton.errors import ConfigError, one_line
from baton.report.reading import SavedRun

_MAX_TOKENS_PER_PIECE = 8  # bytes that never make a character must not swallow the rest


def find_tokenizer(run: SavedRun, named: Path | None) -> Tokenizer | None:
    """The one that is named; else the final model's; else the starting model's, if it is on this machine."""
    if named:
        try:
            return Tokenizer.from_file(str(named / "tokenizer.json" if named.is_dir() else named))
        except Exception as error:  # the library raises plain Exceptions
            raise ConfigError(
                f"--tokenizer: {named} is not a tokenizer.json, or a folder with one. {one_line(error)}"
            ) from None
    for file in _candidates(run):
        with suppress(Exception):  # missing, or being written just now
            return Tokenizer.from_file(str(file))
    return None


def _candidates(run: SavedRun) -> Iterator[Path]:
    yield run.path / "model/tokenizer.json"
    name = str(run.setting("model.name"))
    output_dir = Path(str(run.setting("output_dir")))
    here = run.path.resolve()
    if not output_dir.is_absolute() and here.parts[-len(output_dir.parts) :] == output_dir.parts:
        yield here.parents[len(output_dir.parts) - 1] / name / "tokenizer.json"  # from where the run was started
    yield Path(name, "tokenizer.json")

    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not a hub name
        if isinstance(cached := try_to_load_from_cache(name, "tokenizer.json"), str):
            yield Path(cached)


def split(tokenizer: Tokenizer, ids: Sequence[int], start: int, stop: int) -> Iterator[tuple[range, str]]:
    """The positions and text of each token in ids[start:stop]. Tokens that share a character come as one.

    Each is decoded after the one before it, since some tokenizers drop the space that a text begins with.
    """

    def decode(first: int, end: int) -> str:
        return tokenizer.decode(ids[first:end], skip_special_tokens=False)

    context = max(start - 1, 0)
    for end in range(start + 1, stop + 1):
        before, text = decode(context, start), decode(context, end)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and end < stop and end - start < _MAX_TOKENS_PER_PIECE:
            continue
        yield range(start, end), text[len(before) :] if text.startswith(before) else decode(start, end)
        context = start
        start = end
