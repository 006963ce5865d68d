"""Where a store is: the path of a SQLite file, or the URL of a PostgreSQL database."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from agent_utilities.models.errors import ConfigurationError

_HOST = r"(?:\[[^\]@/]*\]|[^:@/?,\[]*)(?::\d*)?"
# libpq takes more, but would then read part of a password as a host or a port, and print it in its errors.
_URL = re.compile(
    rf"(?P<scheme>postgres(?:ql)?://)(?:(?P<user>[^:@/?]*)(?::[^@/?]*)?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@?]*)?)(?:\?(?P<query>.*))?"
)
_KINDS = "the path of a SQLite file or a postgresql:// URL"


@dataclass(frozen=True, repr=False)
class PostgresUrl:
    """The URL of a PostgreSQL store, which prints without its password."""

    whole: str
    shown: str
    """The URL with no password."""

    def __str__(self) -> str:
        return self.shown

    __repr__ = __str__


Address = Path | PostgresUrl
Location = str | os.PathLike[str] | PostgresUrl


def address_of(location: Location) -> Address:
    """Turn a `store=` argument into an absolute path or a URL, or raise `ConfigurationError`."""
    if isinstance(location, PostgresUrl):
        return location
    if not isinstance(location, str | os.PathLike):
        raise ConfigurationError(f"store must be {_KINDS}, not {type(location).__name__}.")
    text = os.fspath(location).removeprefix("sqlite:///")
    # No message here has the text, which may hold a password. `Path` makes one slash of a URL's two.
    if re.match(r"\s*postgres(ql)?:/", text, re.IGNORECASE):
        return _url_of(text.strip())
    if scheme := re.match(r"\s*([A-Za-z][\w+]+)://", text):
        raise ConfigurationError(f"A {scheme[1]}:// store is not supported. Give {_KINDS}.")
    if re.search(r"://|password\s*=", text, re.IGNORECASE):  # Such as a URL in quotes, or libpq's keywords.
        raise bad_url()
    if text in ("", ":memory:") or "\0" in text:
        raise ConfigurationError(f"store must be {_KINDS}, not {text!r}. For no store, pass None.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def _url_of(text: str) -> PostgresUrl:
    if not (text.isprintable() and (parts := _URL.fullmatch(text))):
        raise bad_url()
    if "/" not in parts["place"] and "@" in (parts["query"] or ""):
        raise bad_url()
    options = (parts["query"] or "").split("&")
    query = "&".join(it for it in options if not re.search("password|secret|scram", unquote(it.partition("=")[0])))
    user = f"{parts['user']}@" if parts["user"] else ""
    return PostgresUrl(text, f"{parts['scheme']}{user}{parts['place']}?{query}".removesuffix("?"))


def bad_url() -> ConfigurationError:
    """Return the error for a URL that is not valid. It does not quote the URL, which may hold a password."""
    return ConfigurationError(
        "The store's URL is not valid. Write it with no quotes, as in postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with libpq's options after a ?, and percent-encode any @, /, ?, % or space in the password."
    )
