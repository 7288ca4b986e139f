"""A server's result, as whoever called can take it."""

import asyncio
import base64

from harness_site.errors import HarnessError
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
        if inner.get("mimeType", "").startswith("image/") and (data := inner.get("data") or inner.get("blob")):
            try:
                images.append((await asyncio.to_thread(lambda text: image_block(base64.b64decode(text)), data))[1])
            except (HarnessError, ValueError):
                texts.append("[An image that is damaged or too large was left out.]")
        else:
            label = f"[{block['type']} {inner.get('uri') or inner.get('mimeType')}]"
            texts.append(f"{label}\n{inner.get('text', '')}".strip())
    return Result("\n".join(texts), tuple(images))
