"""A guess at token counts, for deciding what to cut. Holds never rest on it: they use a token per byte."""

import string

BYTES_PER_TOKEN = 4
_WORD_BYTES = (string.ascii_letters + " ").encode()


def likely_tokens(text: str) -> int:
    """On the high side: words at four bytes a token; digits, punctuation and other scripts at one."""
    data = text.encode(errors="backslashreplace")
    dense = len(data.translate(None, _WORD_BYTES))
    return dense + (len(data) - dense) // BYTES_PER_TOKEN
