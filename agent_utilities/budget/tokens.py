"""A guess at token counts, for deciding what to cut. Holds never rest on it: they use a token per byte."""

import string

BYTES_PER_TOKEN = 4
_WORD_BYTES = (string.ascii_letters + " ").encode()
_OTHER_SCRIPTS = bytes(range(128, 256))


def likely_tokens(text: str) -> int:
    """On the high side: Latin words at four bytes a token, other scripts at two, digits and punctuation at one."""
    data = text.encode(errors="backslashreplace")
    not_latin = data.translate(None, _WORD_BYTES)
    dense = len(not_latin.translate(None, _OTHER_SCRIPTS))
    return dense + (len(not_latin) - dense) // 2 + (len(data) - len(not_latin)) // BYTES_PER_TOKEN
