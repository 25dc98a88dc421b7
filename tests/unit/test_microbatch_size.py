import pytest

from baton.controller.fleet.microbatch_size import remember_size, with_remembered_size
from baton.controller.outputs.run_folder import RunFolder


@pytest.mark.parametrize(
    ("change", "tokens"),
    [
        ("train.lr=0.5", 300),
        ("train.max_tokens_per_microbatch=900", 900),
        ("train.replicas=2", 1000),
        ("train.activation_checkpointing=true", 1000),
    ],
)
def test_a_later_fleet_starts_with_the_size_that_fitted_unless_its_settings_differ(load, tmp_path, change, tokens):
    settings = [f"output_dir={tmp_path / 'run'}", "train.max_tokens_per_microbatch=1000"]
    (tmp_path / "run").mkdir()
    first, later = load("", *settings), load("", *settings, change)
    assert with_remembered_size(first, RunFolder(first)) is first
    message = remember_size(first, RunFolder(first), {"step": 7, "memory/microbatch_tokens": 300})
    assert message.startswith("Step 7 ran out of memory") and "300 tokens" in message
    assert with_remembered_size(later, RunFolder(later)).train.microbatch_tokens == tokens
