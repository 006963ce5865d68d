"""Throwaway PostgreSQL and Temporal servers on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
import time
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
