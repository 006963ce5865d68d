"""Which commands a gateway allows over SSH, and where."""

import importlib.util
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, SecretStr, model_validator

from agent_utilities.models.external import Effect
from agent_utilities.models.printing import decoded
from agent_utilities.models.settings import Settings, Timeout

_DESTINATION = re.compile(r"([\w.@-]+)@(?:([a-zA-Z0-9_][a-zA-Z0-9_.-]*)|\[([0-9a-fA-F:.]+)\])(?::([0-9]{1,5}))?")
# Programs that run whatever their arguments say.
_RUNNERS = re.compile(
    r"(ba|da|a|z|k|c|tc|fi|pw)?sh|powershell|cmd|busybox|eval|exec|command|source|\.|env|sudo|doas|su|runuser|ssh"
    r"|xargs|nohup|nice|time|timeout|watch|chroot|[gm]?awk|python[0-9.]*|perl|ruby|node|php"
)


@dataclass(frozen=True)
class Destination:
    """The user, host and port of an SSH destination."""

    user: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Destination":
        """Parse `user@host` or `user@host:port`, or raise `ValueError`."""
        found = _DESTINATION.fullmatch(text)
        if not found or not 0 < int(found[4] or 22) < 65_536:
            raise ValueError("it must be user@host or user@host:port")
        return cls(found[1], (found[2] or found[3]).lower(), int(found[4] or 22))


@dataclass(frozen=True)
class Family:
    """A family of allowed commands: the words that they start with, and whether they read or write."""

    words: tuple[str, ...]
    effect: Effect


def _checked_destination(text: str) -> str:
    Destination.parse(text)
    return text


def _checked_family(text: str) -> str:
    words = shlex.split(text)
    if not words or words[0].startswith("-"):
        raise ValueError("a family starts with a program's name")
    # What follows a runner must be fixed too: a script or a program, not just options, their values or a number.
    fixed = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not (word.startswith("-") or word.isdigit() or before in ("-u", "-g", "--user"))
    ]
    if not fixed or _RUNNERS.fullmatch(PurePosixPath(fixed[-1]).name or fixed[-1]):
        raise ValueError("it would be a general shell. Name the program or the script that it is to run")
    return text


_Families = Annotated[Sequence[Annotated[str, AfterValidator(_checked_family)]], AfterValidator(tuple)]


class SshScope(Settings):
    """One SSH destination, and the families of commands allowed there. A family is a command's first words."""

    destination: Annotated[str, AfterValidator(_checked_destination)]
    """Where to connect, as `user@host` or `user@host:port`."""
    read: _Families = ()
    """The families of commands that only read, such as `systemctl status`."""
    write: _Families = ()
    """The families of commands that change something, such as `systemctl restart`."""
    approve: _Families = ()
    """The commands of `read` or `write` that also need a person's approval."""
    options: Annotated[Sequence[str], AfterValidator(tuple)] = ()
    """The arguments starting with `-` that may follow a family."""
    client_key: Path | None = None
    """The path of the private key to log in with. This or `password` is required."""
    passphrase: SecretStr | None = None
    """The passphrase of `client_key`, if it has one."""
    password: SecretStr | None = None
    """The password to log in with."""
    known_hosts: Path = Path("~/.ssh/known_hosts")
    """The path of the file of trusted host keys. Nothing is run on a host whose key is not in it."""
    timeout_seconds: Timeout = 60
    """The time limit for one attempt at a command, unless the call has a timeout of its own."""

    secret_fields = ("passphrase", "password", "client_key")

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            destination: str,
            read: Sequence[str] = ...,
            write: Sequence[str] = ...,
            approve: Sequence[str] = ...,
            options: Sequence[str] = ...,
            client_key: str | Path | None = ...,
            passphrase: str | SecretStr | None = ...,
            password: str | SecretStr | None = ...,
            known_hosts: str | Path = ...,
            timeout_seconds: float = ...,
        ) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if importlib.util.find_spec("asyncssh") is None:
            raise ValueError("SSH needs the ssh extra. From a checkout: pip install '.[ssh]'")
        if not self.read and not self.write:
            raise ValueError("read or write is required")
        allowed = [shlex.split(family) for family in (*self.read, *self.write)]
        for index, mark in enumerate(map(shlex.split, self.approve)):
            if not any(set(mark) <= set(words) or set(words) <= set(mark) for words in allowed):
                raise ValueError(f"approve[{index}] is refused: it marks nothing that read or write allows")
        if self.client_key is None and self.password is None:
            raise ValueError("client_key or password is required")
        _ = self.host_keys, self.client_keys  # Read now, so that a bad file is refused before anything is spent.
        return self

    @cached_property
    def address(self) -> Destination:
        return Destination.parse(self.destination)

    @cached_property
    def host_keys(self) -> Any:
        """The trusted host keys, read from `known_hosts`."""
        import asyncssh

        try:
            return asyncssh.import_known_hosts(_text_of(self.known_hosts))
        except (OSError, ValueError) as error:
            raise ValueError(f"known_hosts cannot be read: {error}") from None

    @cached_property
    def client_keys(self) -> Any:
        """The private key read from `client_key`, in a list as asyncssh takes it. None if there is none."""
        import asyncssh

        if self.client_key is None:
            return None
        passphrase = self.passphrase and self.passphrase.get_secret_value()
        try:
            return [asyncssh.import_private_key(_text_of(self.client_key), passphrase or None)]
        except OSError as error:  # Without the path, in case it is the key itself.
            raise ValueError(f"client_key must be the path of a private key: {error.strerror}") from None
        except ValueError as error:
            raise ValueError(f"client_key cannot be read: {error}") from None

    def family_of(self, command: Sequence[str]) -> Family:
        """Return the longest family that `command` starts with, or raise `ValueError` if none allows it.

        A family that is declared as both a read and a write is a write.
        """
        fitting = _fitting([*self.read, *self.write], command)
        if not fitting:
            raise ValueError(f"the commands allowed there start with: {', '.join([*self.read, *self.write])}")
        words = max(fitting, key=len)
        # An option between its words does not make `systemctl restart` a read.
        is_write = any(len(it) >= len(words) for it in _among(self.write, command))
        family = Family(words, "write" if is_write else "read")
        for word in command[len(family.words) :]:
            if word.startswith("-") and word not in self.options and word.partition("=")[0] not in self.options:
                raise ValueError(f"{word!r} would be an option, and is not among the scope's options")
        return family

    def needs_approval(self, command: Sequence[str]) -> bool:
        return bool(_among(self.approve, command))


def _fitting(families: Sequence[str], command: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the families that `command` starts with."""
    return [words for words in map(tuple, map(shlex.split, families)) if tuple(command[: len(words)]) == words]


def _among(families: Sequence[str], command: Sequence[str]) -> list[list[str]]:
    """Return the families whose words are all in `command`, wherever they stand."""
    return [words for words in map(shlex.split, families) if set(words) <= set(command)]


def _text_of(path: Path) -> str:
    return decoded(path.expanduser().read_bytes()) or ""
