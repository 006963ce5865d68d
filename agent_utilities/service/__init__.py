"""A graph as an ASGI app, or as one route of yours. It needs the `server` extra."""

try:
    from agent_utilities.service.app import create_app
    from agent_utilities.service.chat import chat_response, rejoin_chat
except ModuleNotFoundError as error:
    error.add_note("The service needs the server extra. From a checkout: pip install '.[server]'")
    raise

__all__ = ["chat_response", "create_app", "rejoin_chat"]
