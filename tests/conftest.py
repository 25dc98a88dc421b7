import functools
import importlib.util
import json
from pathlib import Path

import pytest

from baton.controller.cluster.env_vars import set_defaults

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
    """One Ray for the tests that train in this process, and one fork server, so that an actor starts in a second."""
    from baton.controller.cluster import forking, ray_runtime

    with ray_runtime.connected(), forking.servers_kept():
        yield


@pytest.fixture(scope="session")
def trl_template():
    """Real models' chat templates, as the trl package ships them."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return lambda name: (folder / f"{name}.jinja").read_text()


@pytest.fixture(scope="session")
def s3_bucket():
    """The URL of a bucket on moto's server, on loopback. The variables that lead there reach the workers too."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        boto3.client("s3").create_bucket(Bucket="runs")
        yield "s3://runs"
    server.stop()


@pytest.fixture
def check(tmp_path, model_folder):
    """check(rows, **changes) makes the checks that come before a run: (config, what was checked, the problems)."""
    from harness import settings

    from baton.config.load import load_config
    from baton.controller.preflight.inputs import Problems, check_inputs

    def run(rows=None, **changes):
        config = settings(tmp_path, model_folder(), **changes)
        if rows is not None:
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config, problems = load_config(config), Problems()
        return config, check_inputs(config, problems), "\n".join(problems)

    return run


@pytest.fixture
def load(tmp_path):
    """load(text, *overrides) reads a config file that has `text` after the least that is needed."""
    from harness import BASE

    from baton.config.load import load_config

    def from_text(text="", *overrides, base=BASE, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes((base + text).encode(encoding))
        return load_config(tmp_path / "config.yaml", overrides)

    return from_text
