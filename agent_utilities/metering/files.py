"""The most tokens that an image or a file can be billed as."""

import io
from typing import Any

from pydantic_ai.messages import BinaryContent, ImageUrl

_IMAGE_TOKENS = 5_000
_GPT_4O_MINI_IMAGE_TOKENS = 50_000  # It bills an image as 33 times the tokens that gpt-4o does.
_PDF_PAGE_TOKENS = 10_000  # A page goes in both as text and as a picture.
_AUDIO_BYTES_PER_TOKEN = 20  # 32 tokens a second, at 6 kbit/s.
_VIDEO_BYTES_PER_TOKEN = 2  # 300 tokens a second, of a still picture.


def file_tokens(file: Any, model_name: str, context_window: int) -> int:
    """What cannot be measured here, such as a document behind a URL, could fill the context window."""
    image = _GPT_4O_MINI_IMAGE_TOKENS if "4o-mini" in model_name else _IMAGE_TOKENS
    if isinstance(file, ImageUrl):
        return image
    if not isinstance(file, BinaryContent):
        return context_window
    size = len(file.data)
    if file.is_image:
        return image
    if file.media_type.startswith("text/") or file.media_type.endswith(("json", "xml", "yaml")):
        return size + 100
    if file.is_audio:
        return min(size // _AUDIO_BYTES_PER_TOKEN + 100, context_window)
    if file.is_video:
        return min(size // _VIDEO_BYTES_PER_TOKEN + image, context_window)
    if file.media_type == "application/pdf" and (pages := _pages(file.data)):
        return min(pages * (_PDF_PAGE_TOKENS - _IMAGE_TOKENS + image), context_window)
    return context_window


def _pages(pdf: bytes) -> int | None:
    from pypdf import PdfReader  # Slow to import, and few runs need it.

    try:
        return len(PdfReader(io.BytesIO(pdf)).pages)
    except Exception:
        return None  # The provider may still be able to read it.
