"""Throwaway PostgreSQL and Temporal servers on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path


def until(condition, seconds=40):
    given_up_at = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < given_up_at, "It never came to that."
        time.sleep(0.01)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class NotInstalled(Exception):
    pass


class Postgres:
    PASSWORD = "hunter22"

    def __init__(self, *, fsync=False):
        found = shutil.which("pg_ctl") or max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None)
        if found is None or os.name != "posix":
            raise NotInstalled(
                "PostgreSQL's server is not installed: pg_ctl is not on the PATH or where Debian has it."
            )
        self._bin, self.folder, self.port = Path(found).resolve().parent, Path(tempfile.mkdtemp()), free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # It will not run as root.
        (self.folder / "password").write_text(self.PASSWORD)
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run(
            "initdb",
            "-U",
            "postgres",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "--no-sync",
            "--locale=C",
            "-E",
            "UTF8",
        )
        with (self.folder / "data/postgresql.conf").open("a") as settings:
            settings.write(
                f"port={self.port}\nlisten_addresses='127.0.0.1'\nunix_socket_directories=''\nfsync={fsync}\n"
            )
        self.url = f"postgresql://postgres:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.start()

    def start(self):
        self._run("pg_ctl", "-l", "log", "-w", "start")

    def stop(self, mode="immediate"):
        """By default as in a crash."""
        self._run("pg_ctl", "-m", mode, "stop")

    def close(self):
        if (self.folder / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *words):
        command = [self._bin / program, "-D", "data", *words]
        subprocess.run(command, cwd=self.folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


class Wire:
    """A proxy in front of PostgreSQL. `on_send(data)` can say to "drop" the link after `data`, or "freeze" it."""

    def __init__(self, postgres):
        self.on_send, self.thaw = lambda data: None, threading.Event()
        self._listener, self._port, self._sockets = socket.create_server(("127.0.0.1", 0)), postgres.port, []
        self.url = postgres.url.replace(str(postgres.port), str(self._listener.getsockname()[1]))
        self.is_down = False
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def connections(self):
        return len(self._sockets) // 2

    def go_down(self):
        """Drop every connection, and each new one while it `is_down`."""
        self.is_down = True
        for it in self._sockets:
            self._cut(it)

    def close(self):
        self.thaw.set()
        for it in (self._listener, *self._sockets):
            self._cut(it)
            it.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._sockets += client, server
                if self.is_down:
                    self._cut(client)
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_sending):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                move = is_sending and self.on_send(data)
                if move == "freeze":
                    self.thaw.wait()
                elif move == "drop":
                    self._cut(source)
                sink.sendall(data)
        self._cut(sink, socket.SHUT_WR)

    def _cut(self, end, how=socket.SHUT_RDWR):
        with suppress(OSError):
            end.shutdown(how)


class Temporal:
    def __init__(self):
        if (found := shutil.which("temporal")) is None:
            raise NotInstalled("Temporal's command is not installed: temporal is not on the PATH.")
        self.address = f"127.0.0.1:{(port := free_port())}"
        self._process = subprocess.Popen(
            [found, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.pid = self._process.pid
        ready = [found, "operator", "namespace", "describe", "-n", "default", "--address", self.address]
        until(lambda: answers(port) and subprocess.run(ready, capture_output=True).returncode == 0)

    def close(self):
        self._process.kill()
        self._process.wait()
