import os
import threading

import pytest

from tests.provider import Provider
from tests.site import Site

os.environ.update(PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_real_providers(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)


def _servers(kind):
    started = []

    def start(*script, **options):
        started.append(kind(*script, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def provide():
    yield from _servers(Provider)


@pytest.fixture
def serve():
    yield from _servers(Site)


@pytest.fixture
def test_is_over():
    """For a thread or a reply that must outlast the run."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"
