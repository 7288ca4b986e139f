"""A Chat Completions server that costs next to nothing. Argument: port.

Each run is four turns that call `read` and one that answers, each of 50 chunks. A prompt with "wait N" is answered
after N seconds, in one turn. One with "from N by one" gets three calls instead: read a file, edit it, run a command.
One with "step N" never ends: each turn takes N seconds and reads another line.
"""

import asyncio
import functools
import json
import re
import sys

import uvloop

CHUNKS = 50
READS = 4
EDITED_FILE, EDITED_NAME = "runs/agent/loop.py", "MAX_UNFINISHED_REPLIES"


def stream(turn, tool=None, **arguments):
    def chunk(delta, finish_reason=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    function = {"name": tool, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{turn}", "type": "function", "function": function}
    chunks = [chunk({"role": "assistant", "content": f"word{number} "}) for number in range(CHUNKS)]
    chunks += [chunk({"tool_calls": [call]}), chunk({}, "tool_calls")] if tool else [chunk({}, "stop")]
    chunks.append({"choices": [], "usage": {"prompt_tokens": 900, "completion_tokens": 50, "total_tokens": 950}})
    common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4.1-mini"}
    events = [f"data: {data}\n\n".encode() for data in (*(json.dumps(common | each) for each in chunks), "[DONE]")]
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    return head + b"".join(b"%x\r\n%s\r\n" % (len(event), event) for event in events) + b"0\r\n\r\n"


STREAMS = [*(stream(turn, "read", path=f"file{turn}.py") for turn in range(READS)), stream(READS)]


@functools.cache
def editing_streams(value, is_agno):
    read, edit, shell = ("read_file", "edit_file", "run_shell") if is_agno else ("read", "edit", "bash")
    file = {"file_path" if is_agno else "path": EDITED_FILE}
    change = {"old_text": f"{EDITED_NAME} = {value}\n", "new_text": f"{EDITED_NAME} = {value + 1}\n"}
    return [
        stream(0, read, **file),
        stream(1, edit, **file, **change),
        stream(2, shell, command="git diff --stat"),
        stream(3),
    ]


async def answer(reader, writer):
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            if head.startswith(b"GET"):
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            if step := re.search(rb"step ([\d.]+)", body):
                await asyncio.sleep(float(step[1]))
                turn = body.count(b'"tool_call_id"')
                writer.write(
                    stream(turn, "read", path=f"file{turn % READS}.py", offset=turn // READS % 100 + 1, limit=1)
                )
                continue
            if wait := re.search(rb"wait ([\d.]+)", body):
                await asyncio.sleep(float(wait[1]))
            edit = re.search(rb"from (\d+) by one", body)
            streams = editing_streams(int(edit[1]), b'"run_shell"' in body) if edit else STREAMS
            writer.write(streams[READS if wait else body.count(b'"tool_call_id"', body.rindex(b'"user"'))])
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    await (await asyncio.start_server(answer, "127.0.0.1", int(sys.argv[1]), backlog=2048)).serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
