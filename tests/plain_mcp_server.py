"""An MCP server over stdio with no packages, which starts at once and can misbehave. Its arguments name its habits."""

import json
import os
import signal
import subprocess
import sys
import time

HABITS = sys.argv[1:]
TOOLS = ["count", "die", "hang", "ignore", "pid", "refuse", "reply", "spawn", "variable"]
counted = 0


def text(value):
    return {"result": {"content": [{"type": "text", "text": str(value)}]}}


def call(name, arguments):
    global counted
    if name == "count":
        counted += 1
        return text(counted)
    if name == "die":
        print("dying now", file=sys.stderr, flush=True)
        os._exit(3)
    if name == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("hanging", file=sys.stderr, flush=True)
        time.sleep(60)
    if name == "pid":
        return text(os.getpid())
    if name == "refuse":
        return {"error": {"code": -32603, "message": "no such city"}}
    if name == "reply":
        return {"result": arguments}
    if name == "spawn":
        return text(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
    if name == "variable":
        return text(os.environ.get(arguments["name"]))
    return None


def answer(method, params):
    if method == "initialize" and "newest" in HABITS:
        supported = {"supported": ["2026-07-28"], "requested": params["protocolVersion"]}
        return {"error": {"code": -32022, "message": "Unsupported protocol version", "data": supported}}
    if method == "initialize":
        about = {"name": "plain", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    if method == "server/discover":
        return {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}
    if method == "tools/list":
        start = int(params.get("cursor") or 0)
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS[start : start + 2]]
        more = start + 2 < len(TOOLS) or "endless" in HABITS
        return {"result": {"tools": tools} | ({"nextCursor": str(start + 2)} if more else {})}
    return call(params["name"], params.get("arguments"))


if "crash" in HABITS:
    sys.exit(f"cannot log in with {os.environ['API_KEY']}")
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and "mute" not in HABITS and (reply := answer(request["method"], request.get("params") or {})):
        if "newest" in HABITS and "result" in reply:
            reply["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
