"""The keys under `rollout.python`."""

from dataclasses import dataclass

from baton.config.keys import key

PYTHON = "python"  # the built-in tool's name, in `rollout.tools` and for the model


@dataclass(kw_only=True)
class PythonToolConfig:
    timeout: float = key(10.0, "Seconds for one program, in place of `rollout.tool_timeout`.", gt=0, le=1e6)
    memory_gb: float = key(1.0, "Memory for one program.", gt=0, le=1e6)
    disk_mb: float = key(64.0, "Room for the files of one program.", gt=0, le=1e6)
    processes: int = key(16, "Most processes and threads of one program.", ge=1, le=1_000_000)
    max_output_chars: int = key(4000, "The model gets this much of the output: its start and end.", ge=2, le=1_000_000)
    workers: int | None = key(None, "Most programs that a replica runs at once; null is the node's cores.", ge=1)
    isolate: bool = key(True, "False runs the model's code with no [sandbox](sandbox.md), as your own user.")
