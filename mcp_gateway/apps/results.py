"""A server's tool result, converted to Harness's `Result`."""

from contextlib import suppress
from typing import Any

from harness_site.errors import HarnessError
from harness_site.text import Json, json_decode
from mcp_gateway.apps.app import TEXT_IS_JSON, Failure
from runs.toolkit.tool import Result


def result_of(sent: Json) -> Result:
    """The value is the structured content, or else the text. The blocks hold the rest of the result."""
    content, structured = sent["content"], sent.get("structuredContent")
    texts = [block["text"] for block in content if block["type"] == "text"]
    text = "\n".join(texts)
    blocks = tuple(block for block in content if block["type"] != "text" or block.get("annotations"))
    text_differs = structured is not None and not _repeats_structured(texts, structured)
    if sent.get("isError"):
        raise Failure("server_error", text, data=structured if text_differs else None, blocks=blocks)
    if (sent.get("_meta") or {}).get(TEXT_IS_JSON):
        return Result(json_decode(text), blocks)
    return Result(text if structured is None else structured, tuple(content) if text_differs else blocks)


def _repeats_structured(texts: list[str], structured: Any) -> bool:
    """SDKs wrap a non-object value in an object, and send a list as one text block for each item."""
    inner = next(iter(structured.values())) if isinstance(structured, dict) and len(structured) == 1 else structured
    if len(texts) == 1 and _is_text_of(texts[0], inner, structured):
        return True
    return isinstance(inner, list) and len(inner) == len(texts) and all(map(_is_text_of, texts, inner))


def _is_text_of(text: str, *values: Any) -> bool:
    with suppress(HarnessError):
        return text in values or json_decode(text) in values
    return False
