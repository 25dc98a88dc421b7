"""The parts of the `data` section: a named held-out set, and the sampler."""

from dataclasses import MISSING, dataclass
from typing import Any

from baton.config.keys import key


@dataclass(kw_only=True)
class EvalSetConfig:
    source: str = key(MISSING, "The set's rows, in any form that `data.train` takes.", min_length=1)
    split: str | None = key(None, "Null is `data.eval_split`.")
    subset: str | None = key(None, "Null is `data.eval_subset`.")
    revision: str | None = key(None, "Null is `data.eval_revision`.", min_length=1)
    options: dict[str, Any] = key(dict, "Laid over `data.eval_options`.")
    prompt_column: str | None = key(None, "Used instead of `data.prompt_column` and `data.prompt_template`.")
    prompt_template: str | None = key(None, "Null is `data.prompt_template`.")


@dataclass(kw_only=True)
class SamplerConfig:
    skip_above: float | None = key(None, "Skip a row whose pass rate was above this.", ge=0, lt=1)
    skip_below: float | None = key(None, "Skip a row whose pass rate was below this.", gt=0, le=1)
    skip_passes: int = key(3, "Passes over the data that a skipped row is left out of.", ge=1, le=255)
    revisit_below: float | None = key(None, "Draw a row once more if its pass rate was below this.", gt=0, le=1)
    revisit_after: int = key(0, "Other rows of its task that are drawn first.", ge=0, le=100_000)

    @property
    def is_on(self) -> bool:
        return (self.skip_above, self.skip_below, self.revisit_below) != (None, None, None)


def eval_key(name: str | None) -> str:
    """The config key of a held-out set."""
    return "data.eval" if name is None else f"data.eval.{name}"
