"""A graph as an ASGI app. It needs the `server` extra."""

from agent_utilities.service.app import create_app

__all__ = ["create_app"]
