"""Check images on input: an image that a provider refuses would fail every later turn of the conversation."""

import base64
import io
import re
from typing import Any

from harness_site.config import MIB
from harness_site.errors import Invalid, TooLarge

MAX_FILE_BYTES = 20 * MIB
MAX_PIXELS = 50_000_000
# The strictest provider takes 5 MB of base64, and 2,000 pixels a side in a request with many images.
MAX_SENT_BYTES = 3 * MIB
MAX_SIDE_PIXELS = 2_000

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_SIGNATURE = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)


def is_image(start: bytes) -> bool:
    return _SIGNATURE.match(start) is not None


def image_block(data: bytes) -> tuple[str, dict[str, Any]]:
    """A description, and an MCP image block that every provider takes. Blocks: call it in a thread."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            description = f"{image.format} image, {image.width}x{image.height}"
            if image.width * image.height > MAX_PIXELS:
                raise TooLarge(f"This {description}, is over {MAX_PIXELS:,} pixels. Make a smaller copy and read that.")
            image.load()
            media_type = Image.MIME[image.format or ""]
            if max(image.size) > MAX_SIDE_PIXELS or len(data) > MAX_SENT_BYTES or getattr(image, "is_animated", False):
                upright = ImageOps.exif_transpose(image).convert("RGBA")
                upright.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
                flat = Image.new("RGB", upright.size, "white")
                flat.paste(upright, mask=upright)
                flat.save(copy := io.BytesIO(), "JPEG", quality=80)
                data, media_type = copy.getvalue(), "image/jpeg"
                description += f", shown as a {flat.width}x{flat.height} JPEG"
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        raise Invalid("This image is damaged or far too large, so it cannot be shown.", code="bad_image") from None
    return description, {"type": "image", "mimeType": media_type, "data": base64.b64encode(data).decode()}
