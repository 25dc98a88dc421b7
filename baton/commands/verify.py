"""`baton verify`: proves the model, on this layout and hardware, against plain transformers."""

from __future__ import annotations

from dataclasses import replace

import torch

from baton.config.schema import Config
from baton.controller.cluster.launch import Connect
from baton.controller.outputs.console import Console
from baton.controller.preflight.inputs import Checked
from baton.controller.preflight.readiness import ready
from baton.controller.verify.comparison import Comparison, Finding
from baton.controller.verify.plain import PlainModel
from baton.controller.verify.scratch import scratch_config, scratch_run
from baton.controller.verify.trial import Observations, Trial
from baton.errors import BatonError, one_line


def run(config: Config, connect: Connect) -> None:
    console = Console()
    with scratch_config(config) as trial_config, ready(trial_config, connect, console) as checked:
        failure = None
        with scratch_run(replace(checked, stands_in_for=config)) as running:
            trial = Trial(running, checked)
            try:
                trial.carry_out()
            except BatonError as error:  # what was seen until then may show the cause
                failure = error
        findings = _compare(checked, trial.found, console) if trial.found.before else []
        if failure:
            raise BatonError(f"The trial stopped early. {failure}")
    _show_costs(trial.found, console)
    if failed := [finding for finding in findings if not finding.holds]:
        later = " The later failures may follow from it." if failed[1:] else ""
        raise BatonError(f"The check of {failed[0].name} failed. {failed[0].meaning}{later}")
    console.say(f"All {len(findings)} checks passed.")


def _compare(checked: Checked, found: Observations, console: Console) -> list[Finding]:
    """It runs in this process once the workers have ended, on the first GPU if they had any."""
    config = checked.config
    on_gpu = config.cluster.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    console.say(f"Recomputing with plain transformers on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}.")
    try:
        comparison = Comparison(found, PlainModel(config, device), config.train.betas[0])
        findings = list(comparison.findings())
    except torch.OutOfMemoryError as error:
        raise BatonError(
            f"The episodes are too long for that. Lower rollout.max_new_tokens. {one_line(error)}"
        ) from None
    console.say(f"{f'In {found.dtype}':<22}{'figure':>9}{'limit':>9}")
    for finding in findings:
        verdict = "ok" if finding.holds else "FAILED"
        console.say(f"  {finding.name:<20}{finding.figure:>9.1e}{finding.limit:>9.1e}  {verdict}")
    for note in comparison.notes:
        console.say(f"Warning: {note}")
    return findings


def _show_costs(found: Observations, console: Console) -> None:
    console.say(f"On {len(found.after)} episodes, of which the longest has {found.longest:,} tokens:")
    for side, size in found.peak_bytes.items():
        console.say(f"  {side}: {found.tokens_per_second[side]:,.0f} tokens/s, and at most {size / 2**30:.1f} GiB")
    console.say("  " + ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in found.seconds.items()))
