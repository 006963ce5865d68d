"""Runs one command over SSH. Each attempt has a connection of its own."""

import asyncio
import shlex
from collections.abc import Sequence
from typing import Any

from agent_utilities.gateway.bodies import Bounded, answer_too_large
from agent_utilities.gateway.calls import Attempts, Call, Reply
from agent_utilities.gateway.definition import Gateway
from agent_utilities.gateway.ssh_scopes import Destination
from agent_utilities.models.errors import ConfigurationError, GatewayError, ScopeDenied
from agent_utilities.models.external import SshResult
from agent_utilities.models.settings import Settings, Timeout
from agent_utilities.models.text import as_text
from agent_utilities.store.codec.classes import restored
from agent_utilities.writes.identity import command_key
from agent_utilities.writes.tries import Outgoing


class SshLimits(Settings):
    """The validated timeout of one SSH command."""

    timeout: Timeout | None


class SshCall(Call[SshResult]):
    """One SSH command, as a call through the gateway."""

    channel = "ssh"

    def __init__(self, destination: str, command: Sequence[str], timeout: float | None) -> None:
        if not isinstance(command, list | tuple) or not all(isinstance(it, str) for it in command):
            raise ConfigurationError('An SSH command is a list of strings, such as ["systemctl", "status", "web"].')
        timeout = SshLimits(timeout=timeout).timeout
        super().__init__("".join(command[:1]), str(destination), timeout=timeout, details=list(command))
        self._command = tuple(command)

    def check_scope(self, gateway: Gateway) -> None:
        try:
            self._find_scope(gateway)
        except ValueError as error:
            raise ScopeDenied(f"{self.method!r} was not run on {self.target!r}: {error}.") from None

    def _find_scope(self, gateway: Gateway) -> None:
        self._gateway, address = gateway, Destination.parse(self.target)
        scope = next((it for it in gateway.ssh if it.address == address), None)
        if scope is None:
            named = ", ".join(it.destination for it in gateway.ssh) or "none"
            raise ValueError(f"the gateway's SSH destinations are {named}")
        if b"\0" in "".join(self._command).encode():
            raise ValueError("an argument has a NUL character")
        family = scope.family_of(self._command)
        self._scope, self.method, self.effect = scope, shlex.join(family.words), family.effect
        self.target, self.reach, self.timeout = scope.destination, "scoped", self.timeout or scope.timeout_seconds
        if scope.needs_approval(self._command):
            self.approval = f"`{self.method}` on {self.target}", f"{self.target}: {shlex.join(self._command)}"

    def as_write(self) -> Outgoing:
        summary = f"`{shlex.join(self._command)[:200]}` on {self.target}"
        return Outgoing("ssh", command_key(self.target, self._command), summary, self.details, restored, _standing_in)

    async def send(self, attempts: Attempts[SshResult]) -> Reply[SshResult]:
        import asyncssh

        try:
            connection = await self._connect()
            try:
                attempts.may_have_arrived = True
                result = await self._execute(connection)
            finally:
                connection.abort()
        except asyncssh.HostKeyNotVerifiable:
            raise ScopeDenied(f"The host key of {self.target} is not in known_hosts, so nothing was run.") from None
        except asyncssh.ConnectionLost as error:
            raise ConnectionResetError(error.reason) from error
        except asyncssh.Error as error:
            if isinstance(error, asyncssh.ChannelOpenError) and error.code != asyncssh.OPEN_CONNECT_FAILED:
                attempts.may_have_arrived = False  # The server turned it down.
            raise GatewayError(f"SSH to {self.target} failed: {error.reason}.") from error
        return Reply(result, result.exit_status, "done")  # It ran, whatever it exited with.

    def timeout_error(self, *, may_have_arrived: bool) -> Exception:
        return TimeoutError(f"The command did not end within {self.timeout:g} seconds.")

    async def _connect(self) -> Any:
        import asyncssh

        scope = self._scope
        # Nothing is taken from the user's SSH configuration or agent, which could reroute or widen the connection.
        return await asyncssh.connect(
            scope.address.host,
            scope.address.port,
            username=scope.address.user,
            known_hosts=scope.host_keys,
            client_keys=scope.client_keys,
            password=scope.password.get_secret_value() if scope.password else None,
            config=None,
            agent_path=None,
            gss_host=None,
            x509_trusted_certs=None,
        )

    async def _execute(self, connection: Any) -> SshResult:
        process = await connection.create_process(shlex.join(self._command), encoding=None)
        process.stdin.write_eof()
        stdout, stderr = await asyncio.gather(self._read(process.stdout), self._read(process.stderr))
        await process.wait_closed()
        if process.returncode is None:
            raise ConnectionResetError("The connection closed before the command ended.")
        return SshResult(process.returncode, stdout, stderr)

    async def _read(self, stream: Any) -> str:
        gateway = self._gateway
        output = Bounded(gateway.max_response_bytes, answer_too_large)
        while chunk := await stream.read(65_536):
            output.add(chunk)
        return gateway.scrubber.scrub(output.whole()).decode(errors="replace")


def _standing_in(given: Any, note: str) -> SshResult:
    return given if isinstance(given, SshResult) else SshResult(0, "" if given is None else as_text(given), note)
