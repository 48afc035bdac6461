"""An MCP server on the official SDK. Arguments: a file for its log, and a port if it is to speak HTTP."""

import asyncio
import json
import os
import sys

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop", log_level="ERROR")


def note(line):
    with open(sys.argv[1], "a", encoding="utf-8") as log:
        log.write(f"{line}\n")


@server.tool()
def get_price(item: str) -> str:
    """The price of an item."""
    if item == "nothing":
        raise ToolError("没有这个商品")
    return json.dumps({"商品": item, "价格": 1.10})


@server.tool()
def get_process() -> dict[str, str]:
    return {"pid": str(os.getpid()), "given": os.getenv("GIVEN", ""), "kept": os.getenv("KEPT", "")}


@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def get_photo() -> Image:
    return Image(data=b"\x89PNG picture", format="png")


@server.tool()
async def pay(amount: int, then: str = "answer") -> int:
    note(f"paid {amount}")
    if then == "die":
        os._exit(1)
    while then == "wait" and not os.path.exists(f"{sys.argv[1]}.go"):
        await asyncio.sleep(0.02)
    return amount


if len(sys.argv) > 2:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    note(f"started {os.getpid()}")
    server.run()
