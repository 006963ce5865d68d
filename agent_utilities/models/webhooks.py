"""Finds the secrets in the paths of webhook and bot URLs.

A secret looks like any other id, so only what comes before it can tell them apart.
"""

import re
from collections.abc import Callable

_SLASH = r"\\?/"  # Some servers escape it in JSON.
# These say that a secret comes next even with no host, which is how some libraries print a URL.
_WELL_KNOWN_PATHS = (
    r"/services/T[A-Z0-9]+/B[A-Z0-9]+/",  # Slack
    r"/(?:triggers|workflows)/[TE][A-Z0-9]{6,}/(?:A[A-Z0-9]+/)?\d+/",  # Slack's workflows
    r"/webhooks/\d{17,}/",  # Discord
    r"/IncomingWebhook/",  # Teams
    r"/bot\d+(?::|%3[Aa])",  # Telegram
    r"/hooks/(?:catch|standard)/\d+/",  # Zapier
    r"/with/key/",  # IFTTT
)
_AFTER_A_KNOWN_PATH = re.compile(rf"(?:{'|'.join(_WELL_KNOWN_PATHS)})([\w-]+(?:,[\w-]+)*)".replace("/", _SLASH))

_URL = re.compile(rf"""(?i)https?:{_SLASH}{_SLASH}(?:[^\s?#"'<>\\]|\\/)+""")
_HOOK = re.compile(r"(?i)hook(?:s|b2)?(?:\.[\w.:-]{1,255})?\\?(?=/)")
"""The end of a label of the host or a segment of the path, as in hooks.example.com or /incoming-webhook/."""
_LONG_SEGMENT = re.compile(r"(?<=/)[\w@%:=~+.-]{15,}[\w=-]")
_READABLE = re.compile(r"(?:(?:[a-z]{1,15}|\d+)(?:[-_.]|$))+|[A-Za-z]+\.[a-z]+")
"""Plain words and numbers, or a file's name."""
_HINTS = ("hook", "/services", "/triggers", "/workflows", "/bot", "/key")


def with_secrets_replaced(text: str, replace: Callable[[str], str]) -> str:
    """Return `text` with what `replace` gives for each secret in a URL's path.

    That is the secret of a well-known path, and in a URL that names a hook, each long segment after that name which
    is not made of words and numbers.
    """

    def in_a_known_path(match: re.Match[str]) -> str:
        return match[0].removesuffix(match[1]) + replace(match[1])

    def in_a_segment(segment: re.Match[str]) -> str:
        return segment[0] if _READABLE.fullmatch(segment[0]) else replace(segment[0])

    def in_a_url(url: re.Match[str]) -> str:
        hook = _HOOK.search(url[0])
        return url[0][: hook.end()] + _LONG_SEGMENT.sub(in_a_segment, url[0][hook.end() :]) if hook else url[0]

    if not any(map(text.lower().__contains__, _HINTS)):  # Far quicker to look for.
        return text
    return _URL.sub(in_a_url, _AFTER_A_KNOWN_PATH.sub(in_a_known_path, text))
