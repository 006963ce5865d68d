"""Keeps secrets out of the record of tool calls."""

import re
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|pwd|secret|credentials?|authorization|cookie|signature"
    r"|(api|access|private|secret|signing)[_ -]?key|(?<!page)(?<!page_)(?<!next_)token|(?<![a-z])auth)s?(?<!tokens)$",
    re.IGNORECASE,
)
# Each has the secret as its last group.
_SECRETS_IN_TEXT = (
    re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})"),
    re.compile(r"://[^/\s:@]*:([^/\s@]+)@"),
    re.compile(r"\b((?:sk|pk|rk|ghp|gho|github_pat|xox[abp])[-_][\w-]{12,}|AKIA[A-Z0-9]{16}|AIza[\w-]{30,})"),
    re.compile(r"[?&](?:key|sig)=([^&\s\"']+)"),
)
_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{3,60})["']?\s{0,3}[:=]\s{0,3}(?:"([^"]*)|'([^']*)|(?=([^\s&"',;]+)))""")
_HINTS = ("pass", "pwd", "secret", "credential", "auth", "cookie", "sig", "key", "token", "bearer", "basic", "@")
_HINTS_OF_KEYS = ("k-", "k_", "ghp", "gho", "github_pat", "xox", "akia", "aiza")


def _might_hold_a_secret(text: str) -> bool:
    """Far quicker than the patterns, and true wherever one of them would match."""
    return any(map(text.lower().__contains__, _HINTS + _HINTS_OF_KEYS))


class Masker:
    """Masks one call's arguments, and then the same secrets wherever its result repeats them."""

    def __init__(self) -> None:
        self._found: set[str] = set()

    def data(self, value: Any) -> Any:
        """`value` must be plain JSON data."""
        if isinstance(value, dict):
            return {k: self._hide(item) if _SECRET_NAME.search(k) else self.data(item) for k, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def text(self, text: str) -> str:
        if _might_hold_a_secret(text):
            for pattern in _SECRETS_IN_TEXT:
                self._found.update(pattern.findall(text))
            for name, *values in _NAMED_VALUE.findall(text):
                if _SECRET_NAME.search(name):
                    self._found.add("".join(values))
        for secret in sorted(self._found - {"", MASK}, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    def _hide(self, value: Any) -> str:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._hide(item)
        elif isinstance(value, str) and len(value) > 3:
            self._found.add(value)
        return MASK
