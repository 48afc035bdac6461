"""A model on loopback that costs almost nothing. It prints its port.

"Fetch N pages." gets one call of `fetch` a turn, until the request holds N results. The path's first part is
the delay in milliseconds.
"""

import asyncio
import json
import re


def reply(body):
    wanted = int(re.search(rb"Fetch (\d+) pages", body)[1])
    held = body.count(b"PAGE-TEXT")
    if held >= wanted:
        message, finish = {"role": "assistant", "content": f"Fetched {held} pages."}, "stop"
    else:
        function = {"name": "fetch", "arguments": json.dumps({"page": held + 1})}
        calls = [{"id": f"call_{held + 1:05}", "type": "function", "function": function}]
        message, finish = {"role": "assistant", "content": None, "tool_calls": calls}, "tool_calls"
    tokens = len(body) // 4
    return {
        "id": f"chatcmpl-{held}",
        "object": "chat.completion",
        "created": 1,
        "model": "bench",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10},
    }


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
            await asyncio.sleep(int(head.split(b"/")[1]) / 1000)
            text = json.dumps(reply(body)).encode()
            writer.write(
                b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
                % (len(text), text)
            )
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024, limit=2**22)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
