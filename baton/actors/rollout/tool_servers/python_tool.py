"""The built-in tool `python`, which runs the model's code in a fresh sandbox for each call."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from baton.actors.rollout.tool_servers.interface import CORES, ToolResult, ToolServerError
from baton.config.python_tool import PYTHON, PythonToolConfig
from baton.sandbox import Outcome, Sandbox, SandboxError

_MAIN = Path(__file__).with_name("python_main.py").read_text()
_OUTPUT_MB = 8  # a program that prints more is killed
_DESCRIPTION = (
    "Run Python code. Returns what it prints, and the value of its last line if that is an expression. "
    "Each call starts afresh, with no variables or files from earlier calls."
)


class PythonTool:
    """A tool server with no state, so it is its own session. Making it checks that this node can run programs."""

    key = "rollout.python"

    def __init__(self, config: PythonToolConfig) -> None:
        self._config = config
        self._sandbox = Sandbox(
            timeout=config.timeout,
            memory_gb=config.memory_gb,
            output_mb=_OUTPUT_MB,
            disk_mb=config.disk_mb,
            processes=config.processes,
            isolate=config.isolate,
        )
        self._sandbox.check(self.key)
        # A program's time starts when it does, so waiting for a thread costs the policy nothing.
        self._threads = ThreadPoolExecutor(config.workers or CORES, "python-tool")
        code = {"type": "string", "description": "The Python code."}
        parameters = {"type": "object", "properties": {"code": code}, "required": ["code"]}
        function = {"name": PYTHON, "description": _DESCRIPTION, "parameters": parameters}
        self.schemas: list[dict[str, Any]] = [{"type": "function", "function": function}]
        where = "in a sandbox" if config.isolate else "with no sandbox, as your own user"
        self.note = (
            f"{'' if config.isolate else 'Warning: '}{self.key}: the model's code runs {where}, for up to "
            f"{config.timeout:g} s in {config.memory_gb:g} GB. Output is cut to {config.max_output_chars:,} "
            "characters."
        )

    def session(self) -> nullcontext["PythonTool"]:
        return nullcontext(self)

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        if arguments.keys() != {"code"} or not isinstance(arguments["code"], str):
            return ToolResult("Error: wrong arguments. It takes one, `code`, which is text.", True)
        stop = threading.Event()
        run = partial(self._sandbox.run, _MAIN, files={"cell.py": arguments["code"]}, stop=stop)
        try:
            outcome = await asyncio.wrap_future(self._threads.submit(run))
        except SandboxError as error:
            raise ToolServerError(f"{self.key}: {error}") from None
        finally:
            stop.set()  # the episode may have been cancelled
        output = _cut((outcome.stdout + outcome.stderr).rstrip(), self._config.max_output_chars)
        text = "\n".join(filter(None, [output, self._verdict(outcome)]))
        return ToolResult(text or "(no output)", not outcome.ok)

    def _verdict(self, outcome: Outcome) -> str | None:
        """How it ended, unless that was well or a traceback says it."""
        if outcome.limit:
            passed = {
                "time": f"timed out after {self._config.timeout:g} s",
                "memory": f"used more than {self._config.memory_gb:g} GB of memory",
                "disk": f"wrote more than {self._config.disk_mb:g} MB of files",
                "output": f"printed more than {_OUTPUT_MB} MB",
            }
            return f"Error: {passed[outcome.limit]}."
        if outcome.exit_code == 0 or (outcome.exit_code == 1 and 'File "cell.py"' in outcome.stdout):
            return None
        return f"Error: exited with code {outcome.exit_code}."


def _cut(text: str, most: int) -> str:
    """Keeps the end too, since the result or the traceback is there."""
    if len(text) <= most:
        return text
    start = most // 2
    return f"{text[:start]}\n[{len(text) - most:,} characters left out]\n{text[start - most :]}"
