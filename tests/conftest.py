import functools
import importlib.util
from pathlib import Path

import pytest

from baton.controller.environment import set_defaults

set_defaults()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """model_folder(family, ...) saves each tiny model once."""
    import tiny

    @functools.cache
    def make(family="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def ray_cluster():
    import ray

    from baton.controller import cluster

    cluster.start()
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def trl_template():
    """Real models' chat templates, as the trl package ships them."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return lambda name: (folder / f"{name}.jinja").read_text()
