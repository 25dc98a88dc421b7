"""Writes the table in docs/models.md, by asking Baton about a tiny model of each family: python docs/make_models.py"""

import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).with_name("models.md")
START = "<!-- families -->"
END = "<!-- end of families -->"
HEADINGS = ["`model_type`", "Training", "Built-in engine", "vLLM", "Tool calls"]


def cells(family: str, folder: str) -> list[str]:
    """`folder` holds a model of the family."""
    import torch
    from family_templates import tool_form

    from baton.actors.rollout.engines.decoding.choosing import proved_decoder
    from baton.actors.rollout.engines.vllm.model import architecture
    from baton.config.schema import ModelConfig
    from baton.models.loading import load_model
    from baton.models.probe import find_path

    model = load_model(ModelConfig(name=folder), torch.float32)
    in_vllm = f"`{architecture(model.stored)}`"
    return [f"`{family}`", str(find_path(model)), str(proved_decoder(model)), in_vllm, tool_form(family)]


def page() -> str:
    """docs/models.md as it should be."""
    import families
    import tiny

    rows = [HEADINGS, ["---"] * len(HEADINGS)]
    for family in sorted(families.NAMES):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(cells(family, tiny.save_model(folder, family)))
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    before, rest = PAGE.read_text().split(START)
    _, after = rest.split(END)
    return f"{before}{START}\n\n{table}\n\n{END}{after}"


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent / "tests"))  # the tiny models and the templates are the tests'
    PAGE.write_text(page())
