"""Looking for markers in text that is still growing."""

from collections.abc import Collection


def may_reach(text: str, markers: Collection[str]) -> bool:
    """Whether `text` holds a marker, or has an ending that could grow into one."""
    return any(marker in text for marker in markers) or ends_inside(text, markers)


def ends_inside(text: str, markers: Collection[str]) -> bool:
    return any(text.endswith(marker[:n]) for marker in markers for n in range(1, len(marker)))


def before_any(text: str, markers: Collection[str]) -> str:
    return text[: min((at for marker in markers if (at := text.find(marker)) >= 0), default=len(text))]
