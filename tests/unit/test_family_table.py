"""The table of families in docs/models.md."""

import runpy

import pytest
from harness import ROOT


@pytest.mark.slow
def test_the_table_of_families_is_what_baton_decides():
    expected = runpy.run_path(str(ROOT / "docs/make_models.py"))["page"]()
    assert (ROOT / "docs/models.md").read_text() == expected, "run python docs/make_models.py"
