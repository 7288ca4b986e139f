"""An MCP server's content blocks, as a run's model gets them."""

import asyncio
import base64

from harness_site.errors import HarnessError
from harness_site.text import json_text
from runs.agent.session import RunSession
from runs.toolkit.images import image_block
from runs.toolkit.tool import Call, Result


async def for_session(call: Call, result: Result) -> Result:
    """A model gets text, and only images that no provider would refuse. Other callers get the result as it is."""
    if not (result.blocks and isinstance(call.session, RunSession)):
        return result
    texts, images = [result.text], []
    for block in result.blocks:
        inner = block.get("resource", block)
        if block["type"] == "text":
            if not isinstance(result.value, str):
                texts.append(block["text"])
        elif (inner.get("mimeType") or "").startswith("image/") and (data := inner.get("data") or inner.get("blob")):
            try:
                images.append((await asyncio.to_thread(lambda text: image_block(base64.b64decode(text)), data))[1])
            except (HarnessError, ValueError):
                texts.append("[An image that is damaged or too large was left out.]")
        else:
            about = {name: inner[name] for name in ("uri", "name", "description", "mimeType") if inner.get(name)}
            texts.append(f"[{block['type']} {json_text(about)}]\n{inner.get('text', '')}".strip())
    return Result("\n".join(texts), tuple(images), result.failed)
