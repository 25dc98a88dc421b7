"""Where the endpoints listen, and the key that guards them."""

import secrets
import socket
from dataclasses import replace
from pathlib import Path

from baton.config.schema import Config
from baton.controller.outputs.console import Console
from baton.errors import ConfigError


def check_http_host(config: Config) -> None:
    host = config.rollout.http_host
    try:
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(
            f"rollout.http_host: cannot listen on '{host}': {error}. Use 0.0.0.0 for every interface."
        ) from None


def with_api_key(config: Config, console: Console) -> Config:
    """A generated key goes to a file that only its owner can read, never to the terminal, which platforms log."""
    rollout = config.rollout
    if rollout.api_key or rollout.http_host in ("localhost", "::1") or rollout.http_host.startswith("127."):
        return config
    path = Path(config.output_dir, "api_key")
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(secrets.token_urlsafe(32))
    console.say(f"The endpoints' API key is in {path}.")
    return replace(config, rollout=replace(rollout, api_key=path.read_text().strip()))
