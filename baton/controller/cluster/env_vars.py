"""Environment variables and files: the controller's defaults, and what it passes on to workers."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from baton.config.code import map_code
from baton.config.mcp import server_files
from baton.config.schema import Config
from baton.errors import ConfigError
from baton.support.sharing import reference_counted

MAX_SHIPPED_BYTES = 64 << 20

_DEFAULTS = {
    # Before glibc 2.41, adding a variable can crash another thread that is reading one. gRPC's own resolver reads them
    # on Ray's threads whenever a connection opens, and the system's resolver does not.
    "GRPC_DNS_RESOLVER": "native",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # or Ray starts an idle Python process for every core
    "RAY_prestart_worker_first_driver": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # Baton retries by itself
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "WANDB_ERROR_REPORTING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or the Agents SDK uploads every episode wherever OPENAI_API_KEY is set
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}
_LOGGERS = {  # the variable that quietens each library, and its level without that
    "transformers": ("TRANSFORMERS_VERBOSITY", logging.WARNING),
    "datasets": ("DATASETS_VERBOSITY", logging.WARNING),
    "huggingface_hub": ("HF_HUB_VERBOSITY", logging.WARNING),
    "mlflow": ("MLFLOW_LOGGING_LEVEL", logging.INFO),
}
_FORWARDED = re.compile(
    r"(HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS|TOKENIZERS|NCCL|TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|VLLM|OPENAI"
    r"|DATABRICKS|AWS|AZURE|FSSPEC|BATON)_.*|DO_NOT_TRACK|GRPC_DNS_RESOLVER|(HTTPS?|NO)_PROXY",
    re.I,
)
_PER_NODE = re.compile(
    r"VLLM_(HOST_IP|PORT|RPC_BASE_PATH|CPU_OMP_THREADS_BIND|DP_.*)|NCCL_(SOCKET_IFNAME|IB_HCA|TOPO_FILE|HOSTID|COMM_ID)"
)
# These are read as a process starts, so they cannot be set from inside it.
_AT_START = re.compile(r"LD_.*|PYTHON.*|MALLOC_.*|GLIBC_TUNABLES|RAY_.*|GRPC_.*")


def set_defaults() -> None:
    """Telemetry and chatter off, unless the user has said otherwise. Must come before those libraries are imported."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextmanager
def as_in_workers(config: Config) -> Iterator[None]:
    """Sets the defaults and the config's `env` here, since the controller also runs the user's code and opens files.

    Where two open configs set one variable, the later wins. Once the last has closed, `os.environ` is as it was before
    the first.
    """
    with with_defaults() as overrides, overrides.applied(config.env):
        yield


class _Overrides:
    """The `env` sections of the open configs, which may close in any order."""

    def __init__(self) -> None:
        self._open: dict[object, Mapping[str, str]] = {}
        self._replaced: dict[str, str | None] = {}

    @contextmanager
    def applied(self, variables: Mapping[str, str]) -> Iterator[None]:
        for name in variables:
            self._replaced.setdefault(name, os.environ.get(name))
        key = object()
        self._open[key] = variables
        try:
            os.environ.update(variables)
            yield
        finally:
            del self._open[key]
            for name in variables:
                values = [others[name] for others in self._open.values() if name in others]
                _set_variable(name, values[-1] if values else self._replaced.pop(name))


@reference_counted
@contextmanager
def with_defaults() -> Iterator[_Overrides]:
    """Afterwards the caller, such as a notebook, has its variables back, and libraries log as they did before."""
    before = dict(os.environ)
    imported = {name for name in _LOGGERS if name in sys.modules}
    set_defaults()
    try:
        yield _Overrides()
    finally:
        for name in os.environ | before:  # Ray, torch and MLflow add variables of their own
            _set_variable(name, before.get(name))
        for library, (variable, level) in _LOGGERS.items():  # each reads its variable once, as it is imported
            if library not in imported and variable not in before:
                logging.getLogger(library).setLevel(level)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    elif os.environ.get(name) != value:
        os.environ[name] = value


@reference_counted
@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hides transformers' progress bars in this process. Workers write theirs to their log files."""
    import transformers

    with ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()  # the hub's too
            stack.callback(transformers.logging.enable_progress_bar)
        yield


def worker_variables(config: Config) -> dict[str, str]:
    inherited = {
        name: v for name, v in os.environ.items() if _FORWARDED.fullmatch(name) and not _PER_NODE.fullmatch(name)
    }
    return inherited | config.env


def start_variables(config: Config) -> dict[str, str]:
    """What an actor's process must start with, also on a cluster that someone else started."""
    return {name: value for name, value in worker_variables(config).items() if _AT_START.fullmatch(name)}


def user_files(config: Config) -> dict[str, bytes]:
    """What another node needs to run the user's code, by path as the config gives it.

    That is each file that the config names, the packages imported from beside them or from the working directory,
    the Python files next to any of those, and `cluster.files`. The code must have been loaded here first.
    """
    code: list[object] = []
    map_code(config, code.append)
    sources = [entry.rpartition(":")[0] for entry in code if isinstance(entry, str)]
    paths = {Path(source) for source in sources if source.endswith(".py")}
    for view in config.by_task().values():
        paths.update(server_files(view.rollout.mcp_servers))
    for folder in {Path(), *(path.parent for path in paths)}:
        paths.update(_imported_from(folder))
    paths.update(neighbour for path in list(paths) for neighbour in path.parent.glob("*.py"))
    for entry in map(Path, filter(None, [*config.cluster.files, config.model.chat_template])):
        paths.update(filter(Path.is_file, entry.rglob("*")) if entry.is_dir() else [entry])
    if sum(path.stat().st_size for path in paths) > MAX_SHIPPED_BYTES:
        raise ConfigError(f"cluster.files: at most {MAX_SHIPPED_BYTES >> 20} MiB is sent to other nodes.")
    return {str(path): path.read_bytes() for path in paths}


def _imported_from(folder: Path) -> Iterator[Path]:
    root = folder.resolve()
    for name, module in sys.modules.copy().items():  # other threads may be importing
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.split(".")[0] != "baton" and file.startswith(str(root / name.split(".")[0])):
            yield folder / Path(file).relative_to(root)
