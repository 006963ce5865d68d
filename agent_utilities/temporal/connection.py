"""The connection to Temporal, and our names in it."""

import temporalio.client
from temporalio.envconfig import ClientConfig

from agent_utilities.models.errors import ConfigurationError

Temporal = str | temporalio.client.Client


async def connected(temporal: Temporal) -> temporalio.client.Client:
    """The namespace, TLS and an API key come from Temporal's own `TEMPORAL_*` variables and profile."""
    if isinstance(temporal, temporalio.client.Client):
        return temporal
    if not isinstance(temporal, str) or not temporal.strip():
        raise ConfigurationError("temporal must be an address, as in 127.0.0.1:7233, or a temporalio Client.")
    try:
        options = ClientConfig.load_client_connect_config()
        options["target_host"] = temporal.strip()
        return await temporalio.client.Client.connect(**options)
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigurationError(f"Temporal cannot be reached at {temporal!r}: {error}") from error


def task_queue_of(queue: str) -> str:
    if not (isinstance(queue, str) and 0 < len(queue) <= 200 and queue.isprintable()):
        raise ConfigurationError(f"A queue is named by one line of text, as its graph is, not by {queue!r:.200}.")
    return f"agent-utilities/{queue}"
