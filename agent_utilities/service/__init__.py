"""A graph as an ASGI app. It needs the `server` extra."""

try:
    from agent_utilities.service.app import create_app
except ModuleNotFoundError as error:
    error.add_note("The service needs the server extra. From a checkout: pip install '.[server]'")
    raise

__all__ = ["create_app"]
