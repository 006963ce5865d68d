"""A real MCP server on stdio. Its arguments: a file for its process id, and how long it takes to start."""

import asyncio
import os
import sys
import time
from pathlib import Path

Path(sys.argv[1]).write_text(str(os.getpid()))
time.sleep(float(sys.argv[2]))

from mcp.server.mcpserver import MCPServer  # noqa: E402

server = MCPServer("pages")


@server.tool()
def search(page: int) -> str:
    return f"{page} " + "word " * 20_000


@server.tool()
async def hang() -> str:
    await asyncio.sleep(60)
    return "late"


@server.tool(annotations={"title": "Charge a card"})
async def charge(ledger: str, then: str = "return") -> str:
    with open(ledger, "a") as file:
        file.write("charged\n")
    if then == "refuse":
        raise ValueError("The card was declined.")
    if then == "crash":
        os._exit(1)
    if then == "hang":
        await asyncio.sleep(60)
    return "charged"


server.run()
