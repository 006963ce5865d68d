"""The most tokens that an image or a file can be billed as."""

import io
import zipfile
from contextlib import suppress
from typing import Any

from pydantic_ai.messages import BinaryContent, ImageUrl

# By the first of these that is in the model's name.
_IMAGE_TOKENS = {
    "4o-mini": 50_000,
    "gpt-4": 5_000,
    "claude": 5_000,
    "gemini": 5_000,
    "gpt-": 16_500,
    "qwen": 16_500,
    "": 6_500,
}
_TEXT_TOKENS_PER_PDF_PAGE = 5_000  # A page goes in both as text and as a picture.
_AUDIO_BYTES_PER_TOKEN = 20  # 32 tokens a second, at 6 kbit/s.
_VIDEO_BYTES_PER_TOKEN = 2  # 300 tokens a second, of a still picture.


def file_tokens(file: Any, model_name: str, context_window: int) -> int:
    """What cannot be measured here, such as a document behind a URL, could fill the context window."""
    image = next(tokens for name, tokens in _IMAGE_TOKENS.items() if name in model_name.lower())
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
        return min(pages * (_TEXT_TOKENS_PER_PDF_PAGE + image), context_window)
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(file.data)) as office_document:
        unpacked = sum(image if "/media/" in it.filename else it.file_size for it in office_document.infolist())
        return min(unpacked, context_window)
    return context_window


def _pages(pdf: bytes) -> int | None:
    from pypdf import PdfReader  # Slow to import, and few runs need it.

    try:
        return len(PdfReader(io.BytesIO(pdf)).pages)
    except Exception:
        return None  # The provider may still be able to read it.
