"""An MCP server on stdio that starts at once, since it imports no SDK. Its argument is a folder.

It refuses to start while that has a file `broken`, where it notes each try. It notes each charge in `charges`.
"""

import json
import os
import sys
from pathlib import Path

folder = Path(sys.argv[1])
if (folder / "broken").exists():
    with open(folder / "broken", "a") as file:
        file.write("tried\n")
    sys.exit(1)

TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": name != "charge"}}
    for name in ("pid", "charge")
]


def answer(method, params):
    if method == "initialize":
        identity = {"name": "light", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": identity}
    if method == "tools/list":
        return {"tools": TOOLS}
    if method != "tools/call":
        return None
    if params["name"] == "charge":
        with open(folder / "charges", "a") as file:
            file.write("charged\n")
    if params["arguments"].get("crash"):
        os._exit(1)
    if params["arguments"].get("sample"):
        asked = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}
        print(json.dumps({"jsonrpc": "2.0", "id": "sample", **asked}), flush=True)
        return {"content": [json.loads(next(sys.stdin))["result"]["content"]]}
    return {"content": [{"type": "text", "text": str(os.getpid())}]}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = answer(request["method"], request.get("params"))
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "No such method."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
