"""Billed paths that cannot be metered, and so are refused."""

from typing import Any, NoReturn

from pydantic_ai.toolsets import AbstractToolset

from agent_utilities.models.errors import ConfigurationError


def refuse_batches() -> NoReturn:
    raise ConfigurationError("A batch is billed after the run that sent it may have ended. Remove BatchModelRequests.")


def refuse_sampling(toolset: AbstractToolset[Any]) -> None:
    if getattr(toolset, "sampling_model", None) is not None:
        raise ConfigurationError(
            f"{toolset.label} has a sampling_model, which its server can call outside any budget. Remove it."
        )
