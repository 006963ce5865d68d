"""The connection to Temporal, and our names in it."""

import re

import temporalio.client
from temporalio.envconfig import ClientConfig

from agent_utilities.models.errors import ConfigurationError, TemporalUnreachable

Temporal = str | temporalio.client.Client


async def connected(temporal: Temporal, *, lazily: bool = False) -> temporalio.client.Client:
    """Return a client for an address, or the client that was given.

    The namespace, TLS and an API key come from Temporal's own `TEMPORAL_*` variables and profile.
    """
    if isinstance(temporal, temporalio.client.Client):
        return temporal
    if not isinstance(temporal, str) or not temporal.strip():
        raise ConfigurationError("temporal must be an address, as in 127.0.0.1:7233, or a temporalio Client.")
    try:
        options = ClientConfig.load_client_connect_config()
        options["target_host"] = temporal.strip()
        return await temporalio.client.Client.connect(**options, lazy=lazily)
    except (RuntimeError, ValueError, OSError) as error:
        raise TemporalUnreachable(f"Temporal cannot be reached at {temporal!r}: {gist_of(error)}") from error


def gist_of(error: BaseException) -> str:
    """Return an SDK error's message as one sentence. Its own text is often a dump of Rust's structures."""
    messages = re.findall(r'(?:message|error): "([^"]+)"', str(error))
    return f"{(messages[-1] if messages else str(error)).rstrip('.')}."


def task_queue_of(queue: str) -> str:
    """Check a queue's name, and return the name of its task queue in Temporal."""
    if not (isinstance(queue, str) and 0 < len(queue) <= 200 and queue.isprintable()):
        raise ConfigurationError(f"A queue is named by one line of text, as its graph is, not by {queue!r:.200}.")
    return f"agent-utilities/{queue}"
