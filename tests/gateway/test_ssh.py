"""Commands against an SSH server on loopback, which hands them to a real shell."""

import asyncio
import json
import shlex
import sys

import asyncssh
import pytest

from agent_utilities import (
    AmbiguousWrite,
    ConfigurationError,
    Gateway,
    GatewayError,
    Retry,
    ScopeDenied,
    SshScope,
    current_run,
    run_graph,
)
from tests.helpers import attempts, dimension, in_a_step, output, pending

pytestmark = pytest.mark.anyio

SHOW_ARGUMENTS = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]


class Host:
    def __init__(self, folder):
        self.folder, self.connections, self.commands, self.drops = folder, 0, [], 0
        self.key, self.client_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))

    async def start(self):
        host = self

        class Counting(asyncssh.SSHServer):
            def connection_made(self, connection):
                host.connections += 1
                if host.connections <= host.drops:
                    connection.abort()

        allowed = asyncssh.import_authorized_keys(self.client_key.export_public_key().decode())
        options = {"server_host_keys": [self.key], "authorized_client_keys": allowed, "config": None, "encoding": None}
        self.server = await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Counting, process_factory=self._run, **options
        )
        self.destination = f"deploy@127.0.0.1:{self.server.get_port()}"
        self.client_key.write_private_key(self.folder / "id")
        self.trust(self.key)

    def trust(self, key, encoding="utf-8"):
        line = f"[127.0.0.1]:{self.server.get_port()} {key.export_public_key().decode().strip()}\r\n"
        (self.folder / "known_hosts").write_bytes(line.encode(encoding))

    def scope(self, **options):
        families = {
            "read": ["echo", "hang read", shlex.join(SHOW_ARGUMENTS)],
            "write": ["touch", "false", "drop", "hang"],
        }
        files = {"client_key": self.folder / "id", "known_hosts": self.folder / "known_hosts"}
        return SshScope(**{"destination": self.destination} | families | files | options)

    def gateway(self, scope=None, **options):
        return Gateway(ssh=[scope or self.scope()], read_retry=Retry(delays=[0]), **options)

    def running(self, *command, **options):
        return lambda run: run.ssh(self.destination, command, **options)

    async def _run(self, process):
        self.commands.append(process.command)
        if process.command.startswith("drop"):
            process.channel.get_connection().abort()
        elif process.command.startswith("hang"):
            await process.wait_closed()
        else:
            pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
            shell = await asyncio.create_subprocess_shell(process.command, cwd=self.folder, **pipes)
            stdout, stderr = await shell.communicate()
            process.stdout.write(stdout)
            process.stderr.write(stderr)
            process.exit(shell.returncode)


@pytest.fixture
async def host(tmp_path):
    host = Host(tmp_path)
    await host.start()
    yield host
    host.server.close()


async def test_arguments_reach_the_program_as_they_are(host):
    words = [
        "a b",
        "; touch made",
        "$(touch made)",
        "`touch made`",
        "'\"",
        "a\ntouch made",
        "*",
        "~",
        "",
        "é",
        "> made",
    ]
    result = await in_a_step(host.running(*SHOW_ARGUMENTS, *words), host.gateway())
    assert json.loads(output(result).stdout) == words
    assert not (host.folder / "made").exists()
    assert result.metadata.usage.external_attempts == 1
    assert result.metadata.usage.side_effects == 0


async def test_a_write_is_a_side_effect_and_a_failed_command_is_a_result(host):
    def work(ctx):
        return [current_run().ssh(host.destination, command) for command in (["touch", "made"], ["touch", "no/such"])]

    result = await run_graph(work, "go", gateway=host.gateway())
    made, failed = output(result)
    assert made.exit_status == 0
    assert not made.stderr
    assert failed.exit_status == 1
    assert failed.stderr
    assert result.metadata.usage.side_effects == 2
    assert (host.folder / "made").exists()
    assert [(call.channel, call.method) for call in result.external_calls] == [("ssh", "touch")] * 2


@pytest.mark.parametrize(
    ("user", "command"),
    [
        ("root", ["echo"]),
        ("deploy", ["sh", "-c", "echo"]),
        ("deploy", ["echo; id"]),
        ("deploy", ["echoes"]),
        ("deploy", []),
        ("deploy", ["touch", "--reference=/etc/hosts", "a"]),
        ("deploy", ["echo", "a\0b"]),
        ("deploy", ["echo", "\udcff"]),
    ],
)
async def test_what_is_not_allowed_opens_no_connection(host, user, command):
    destination = host.destination.replace("deploy", user)
    result = await in_a_step(lambda run: run.ssh(destination, command), host.gateway())
    assert type(result.exception) is ScopeDenied
    assert attempts(result) == ["denied"]
    assert host.connections == 0
    assert result.model_dump_json()


async def test_an_option_passes_if_the_scope_lists_it(host):
    result = await in_a_step(host.running("echo", "-n", "a"), host.gateway(host.scope(options=["-n"])))
    assert output(result).stdout.endswith("a")


async def test_an_option_does_not_turn_a_write_into_a_read(host):
    gateway = host.gateway(host.scope(read=["echo"], write=["echo restart"], options=["-n"]))
    result = await in_a_step(host.running("echo", "-n", "restart"), gateway)
    assert result.metadata.usage.side_effects == 1


async def test_a_command_must_be_a_list(host):
    result = await in_a_step(lambda run: run.ssh(host.destination, "echo a"), host.gateway())
    assert type(result.exception) is ConfigurationError
    assert host.connections == 0


@pytest.mark.parametrize("known", ["another key", "nothing"])
async def test_an_unknown_host_key_runs_nothing_and_is_not_tried_again(host, known):
    host.trust(asyncssh.generate_private_key("ssh-ed25519"))
    if known == "nothing":
        (host.folder / "known_hosts").write_text("")
    result = await in_a_step(host.running("echo"), host.gateway())
    assert "host key" in result.error
    assert host.commands == []
    assert host.connections == 1
    assert result.metadata.usage.external_attempts == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_its_files_are_read_however_they_were_saved(host, encoding):
    host.trust(host.key, encoding)
    (host.folder / "id").write_bytes((host.folder / "id").read_text().replace("\n", "\r\n").encode(encoding))
    result = await in_a_step(host.running("echo", "a"), host.gateway())
    assert output(result).stdout == "a\n"


async def test_a_refused_login_is_not_ambiguous(host):
    asyncssh.generate_private_key("ssh-ed25519").write_private_key(host.folder / "id")
    result = await in_a_step(host.running("touch", "a"), host.gateway())
    assert pending(result, "error") == []
    assert type(result.exception) is GatewayError
    assert host.connections == 1


@pytest.mark.parametrize(("cap", "outcome"), [(3, "ok"), (2, "budget_exceeded")])
async def test_every_connection_is_counted(host, cap, outcome):
    host.drops = 2
    result = await in_a_step(host.running("echo"), host.gateway(), max_external_attempts=cap)
    assert result.metadata.outcome == outcome
    assert host.connections == cap
    assert result.metadata.usage.external_attempts == cap


@pytest.mark.parametrize("command", ["drop", "hang"])
async def test_a_write_that_loses_its_answer_is_run_once(host, command):
    async def work(run):
        for _ in range(2):
            with pytest.raises(AmbiguousWrite):
                await run.ssh(host.destination, [command], timeout=1)

    assert pending(await in_a_step(work, host.gateway())) == ["ambiguous_write"]
    assert host.commands == [command]


async def test_the_deadline_ends_a_command(host):
    result = await in_a_step(host.running("hang", "read"), host.gateway(), max_duration_seconds=1)
    assert dimension(result) == "duration"
    assert result.handoff.pending == []
    assert attempts(result) == ["timeout"]


async def test_output_is_bounded(host):
    result = await in_a_step(host.running("echo", "x" * 200), host.gateway(max_response_bytes=100))
    assert "max_response_bytes" in result.error


async def test_a_marked_family_needs_approval(host):
    gateway = host.gateway(host.scope(approve=["touch live"]))
    result = await in_a_step(host.running("touch", "other", "live"), gateway)
    assert pending(result) == ["approval"]
    assert host.connections == 0
    assert result.handoff.pending[0].details == ["touch", "other", "live"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"write": [it]}, r"write\[0\].*general shell")
            for it in ("bash", "/bin/sh -c", "sudo -u app", "timeout 5", "python3.11")
        ),
        ({"approve": ["tuoch"]}, r"approve\[0\].*marks nothing"),
        ({"read": [""]}, r"read\[0\]"),
        ({"read": "uptime"}, "read="),
        ({"read": [], "write": []}, "read or write"),
        ({"destination": "web1"}, "destination.*user@host"),
        ({"destination": "me@-oProxyCommand=x"}, "destination"),
        ({"known_hosts": None}, "known_hosts"),
        ({"known_hosts": "missing"}, "known_hosts cannot be read"),
        ({"client_key": "-----BEGIN hunter22"}, "client_key must be the path"),
        ({"client_key": None}, "client_key or password"),
    ],
)
async def test_a_malformed_scope_is_refused_by_field(host, options, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        host.scope(**options)
    assert "hunter22" not in str(raised.value)
