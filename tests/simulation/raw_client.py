"""Asks the simulated provider as an SDK would: by a plain HTTP client, in OpenAI's chat format."""

import json
import uuid
from unittest import mock

import httpcore2
import httpx2
from pydantic_ai import ModelRequest
from pydantic_ai.exceptions import ModelConnectionError, ModelHTTPError
from pydantic_ai.models import ModelRequestParameters

_CLIENT = httpx2.AsyncClient(trust_env=False)


class RawClient:
    def __init__(self):
        # The process remembers a host's rate limits, which must not reach the next seed.
        self._url = f"https://{uuid.uuid4().hex}.example.test/v1/chat/completions"

    async def complete(self, provider, prompt):
        body = {"model": provider.model_name, "messages": [{"role": "user", "content": prompt}]}
        response = await _CLIENT.post(self._url, json=body, extensions={"provider": provider})
        return response.raise_for_status().json()["choices"][0]["message"]["content"]


def no_sockets():
    """Answer in the place of the connection pool, which is below the transport that the engine meters."""
    return mock.patch.object(httpcore2.AsyncConnectionPool, "handle_async_request", _answer)


async def _answer(pool, request):
    body = json.loads(b"".join([it async for it in request.stream]))
    messages = [ModelRequest.user_text_prompt(body["messages"][0]["content"])]
    settings = {"max_tokens": body["max_tokens"]}
    try:
        reply = await request.extensions["provider"].request(messages, settings, ModelRequestParameters())
    except ModelHTTPError as error:
        return _response(error.status_code, error={"message": "No."})
    except ModelConnectionError as error:
        raise (httpcore2.ConnectError if error.phase == "connect" else httpcore2.ReadTimeout)(str(error)) from None
    usage = {"prompt_tokens": reply.usage.input_tokens, "completion_tokens": reply.usage.output_tokens}
    choice = {"message": {"role": "assistant", "content": reply.text}, "finish_reason": reply.finish_reason}
    return _response(200, choices=[choice], usage=usage if reply.usage.input_tokens else None)


def _response(status, **body):
    return httpcore2.Response(status, headers={"content-type": "application/json"}, content=json.dumps(body).encode())
