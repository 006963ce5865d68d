"""Runs on workers, through Temporal. It needs the `temporal` extra."""

try:
    from agent_utilities.temporal.client import Client
    from agent_utilities.temporal.worker import run_worker
except ModuleNotFoundError as error:
    error.add_note("Workers need the temporal extra. From a checkout: pip install '.[temporal]'")
    raise

__all__ = ["Client", "run_worker"]
