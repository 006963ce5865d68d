import os
import threading

import pytest

from tests.provider import Provider

os.environ.update(PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_real_providers(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_AUTH_TOKEN")):
            monkeypatch.delenv(name)


@pytest.fixture
def provide():
    providers = []

    def start(script, **options):
        providers.append(Provider(script, **options))
        return providers[-1]

    yield start
    for provider in providers:
        provider.close()


@pytest.fixture
def test_is_over():
    """For a thread or a reply that must outlast the run."""
    event = threading.Event()
    yield event
    event.set()
