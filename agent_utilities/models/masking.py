"""Keeps secrets out of the record of tool calls, error messages and the log."""

import logging
import re
from collections.abc import Callable
from typing import Any

from agent_utilities.models.webhooks import with_secrets_replaced

MASK = "***"
_SHORTEST_SECRET = 6  # Shorter values are masked where they are named, but not hunted elsewhere.

_NAME = (
    r"(?:password|passwd|passphrase|pwd|secret|credential|authorization|cookie|signature"
    r"|(?:api|access|private|secret|signing)[_ -]?key|(?<!page)(?<!page_)(?<!next_)token|(?<![a-z])auth)s?(?<!tokens)"
)
_SECRET_NAME = re.compile(f"{_NAME}$", re.IGNORECASE)
_NAMED = rf"""(?i){_NAME}["']? ?[:=] ?"""
# Each has the secret as its one group.
_SECRETS_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        rf'{_NAMED}"([^"]+)',
        rf"{_NAMED}'([^']+)",
        rf"""{_NAMED}(?:(?:bearer|basic|token) )?([^\s&"',;]{{4,}})""",
        r"\bBearer ((?=[\w.~+/=-]*\d)[\w.~+/=-]{8,})",
        r"://[^/\s:@]*:([^/\s@]+)@",
        r"\b((?:sk|pk|rk|ghp|gho|github_pat|xox[abp])[-_][\w-]{12,}|AKIA[A-Z0-9]{16}|AIza[\w-]{30,})",
        r"[?&](?:key|sig)=([^&\s\"']+)",
    )
]
# Far quicker to look for than the patterns, and one is in any text that they match.
_HINTS = (
    *("pass", "pwd", "secret", "credential", "auth", "cookie", "sig", "key", "token", "bearer", "@"),
    *("k-", "k_", "ghp", "gho", "github_pat", "xox", "akia", "aiza"),
)


class Masker:
    """Masks secrets by their names and shapes, and from then on wherever they are repeated."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def data(self, value: Any) -> Any:
        """Return `value` with its secrets masked. It must be plain JSON data."""
        known = len(self._known)
        masked = self._data(value)
        return self._data(masked) if len(self._known) > known else masked  # A repeat can come before its secret.

    def text(self, text: str) -> str:
        """Return `text` with its secrets masked, and remember those that it finds."""
        text = with_secrets_replaced(text, self._hide)
        if any(map(text.lower().__contains__, _HINTS)):
            for pattern in _SECRETS_IN_TEXT:
                text = pattern.sub(self._hide_group, text)
        for secret in sorted(self._known, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    def _data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: self._hide(item) if _SECRET_NAME.search(k) else self._data(item) for k, item in value.items()}
        if isinstance(value, list):
            return [self._data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _hide_group(self, match: re.Match[str]) -> str:
        if match[1].lower() in ("bearer", "basic", "token"):  # Only the scheme of a secret that is masked already.
            return match[0]
        start, end = (index - match.start() for index in match.span(1))
        return match[0][:start] + self._hide(match[1]) + match[0][end:]

    def _hide(self, value: Any) -> str:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._hide(item)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            self._known.add(value)
        return MASK


def with_webhooks_masked(text: str) -> str:
    """Return `text` with only the secrets in URLs' paths masked. Unlike `Masker`, it takes no prose for a secret."""
    return with_secrets_replaced(text, lambda _: MASK)


def rewrite_record(record: logging.LogRecord, rewrite: Callable[[str], str]) -> None:
    """Rewrite a log record's message and traceback, for every handler."""
    try:
        message = record.getMessage()
    except Exception:  # Its arguments do not fit it, which is not to fail the code that logs.
        message = record.msg = f"{record.msg!r} % {record.args!r}"
        record.args = ()
    if (rewritten := rewrite(message)) != message:
        record.msg, record.args = rewritten, ()
    if record.exc_info and record.exc_info[1]:
        traceback = logging.Formatter().formatException(record.exc_info)
        record.exc_text = rewrite(traceback)
        if record.exc_text != traceback:  # A handler could print the exception itself.
            record.exc_info = None


def _mask(record: logging.LogRecord) -> bool:
    rewrite_record(record, Masker().text)
    return True


# The engine imports this before any run. A logger's filter does not apply to its children, and httpx2 logs the URL
# of each request through the gateway.
for _name in ("agent_utilities", "agent_utilities.events", "httpx2"):
    logging.getLogger(_name).addFilter(_mask)
