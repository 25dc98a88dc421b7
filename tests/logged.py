"""Reading back what W&B and TensorBoard were given, with their own readers."""

import json
import subprocess

# W&B stays offline. Should it try to connect all the same, it meets a closed port on this machine.
WANDB_OFFLINE = {"WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_ERROR_REPORTING": "false"}


def wandb_variables(folder):
    """They also keep W&B from the user's own settings, credentials and caches."""
    names = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC")
    return WANDB_OFFLINE | {name: str(folder / name.lower()) for name in names}


def wandb_records(folder, kind):
    """The records of one kind, such as `run` or `exit`, of every process that logged the run in `folder`."""
    from wandb.util import get_core_path

    records = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json", "--run-file", file, file.parent]
        records += map(json.loads, subprocess.run(command, capture_output=True, timeout=120).stdout.splitlines())
    assert records
    return [record[kind] for record in records if record["type"] == kind]


def wandb_rows(folder):
    return [row["item"] for row in wandb_records(folder, "history")]


def tensorboard_reader(folder):
    """The reader behind TensorBoard's dashboards."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


def tensorboard_values(reader, tag):
    from tensorboard.util.tensor_util import make_ndarray

    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]
