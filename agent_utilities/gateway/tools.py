"""Ready-made tools with which a model makes HTTP requests within the gateway's scope."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import httpx2
from pydantic_ai import RunContext, Tool, ToolDefinition, ToolFailed
from pydantic_ai.toolsets import FunctionToolset

from agent_utilities.context import require_caller
from agent_utilities.gateway.http import client_of
from agent_utilities.gateway.polls import Poll, PollLimits
from agent_utilities.models.errors import describe
from agent_utilities.models.text import as_text

_SHOWN_HEADERS = ("content-type", "location", "link", "retry-after")
_FAILURES = (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError)


def gateway_tools(
    *, headers: Mapping[str, str] | None = None, poll_interval: float | None = None, max_checks: int = 30
) -> FunctionToolset[Any]:
    """Return a toolset of `http_fetch`, `http_request` and `http_poll`.

    Each is offered only if the run's gateway has a scope for it.

    `headers` go with every request. A model cannot set any: an `Idempotency-Key` that it made up would get a write
    repeated to a server that ignores the key.
    """
    limits = PollLimits(interval=poll_interval, max_checks=max_checks, timeout=None)

    async def http_fetch(url: str, params: dict[str, str] | None = None) -> dict[str, Any]:
        """GET a URL.

        Args:
            url: The whole URL.
            params: Query parameters, which are escaped for you.
        """
        try:
            target = httpx2.URL(url).copy_merge_params(params) if params else url
            return _shown(await client_of(require_caller()).get(target, headers=headers))
        except _FAILURES as error:
            raise ToolFailed(describe(error)) from error

    async def http_request(
        method: Literal["POST", "PUT", "PATCH", "DELETE"], url: str, json: Any = None
    ) -> dict[str, Any]:
        """Change something. If the answer is lost, do not send it again in any form.

        Args:
            method: The HTTP method.
            url: The whole URL.
            json: The body.
        """
        try:
            # A redirect is the write's answer. Following it could fail, and make the write look as if it had.
            client = client_of(require_caller())
            return _shown(await client.request(method, url, json=json, headers=headers, follow_redirects=False))
        except (*_FAILURES, ValueError) as error:
            raise ToolFailed(describe(error)) from error

    async def http_poll(url: str, job_id: str, field: str, ends_with: list[str]) -> dict[str, Any]:
        """Wait for a remote job to end. Use this rather than fetching its status again and again.

        Args:
            url: The job's status URL, which answers in JSON.
            job_id: The job's id.
            field: The field that holds its state, such as "status" or "job.state".
            ends_with: Every state in which it has ended, failed ones too.
        """
        endings = {state.casefold() for state in ends_with}

        def has_ended(response: httpx2.Response) -> bool:
            try:
                state = response.raise_for_status().json()
                for key in field.split("."):
                    state = state[key]
            except (ValueError, KeyError, TypeError):
                raise ToolFailed(f"The answer has no field {field!r}: {as_text(_shown(response))[:1_000]}") from None
            return as_text(state).casefold() in endings

        if not endings:
            raise ToolFailed("ends_with must name at least one state.")
        try:
            poll = Poll(require_caller(), url, as_text(job_id), headers)
            return _shown(await poll.wait(has_ended, limits, None, None))
        except _FAILURES as error:
            raise ToolFailed(describe(error)) from error

    reads = {"effect": "read"}
    return FunctionToolset(
        [
            Tool(http_fetch, metadata=reads, prepare=_with_scope),
            Tool(http_request, sequential=True, prepare=_with_scope),
            Tool(http_poll, metadata=reads, prepare=_with_scope),
        ]
    )


async def _with_scope(ctx: RunContext[Any], tool: ToolDefinition) -> ToolDefinition | None:
    """Add the allowed URL prefixes to a tool's description, or hide the tool if there are none."""
    gateway = require_caller().run.session.gateway
    asking = [it for it in gateway.read if it.methods and "POST" in it.methods]
    scopes = [*gateway.write, *asking] if tool.name == "http_request" else gateway.read
    allowed = [*map(str, scopes), *(f"{scope} (with approval)" for scope in gateway.ask)]
    description = f"{tool.description}\n\nAllowed URL prefixes: {', '.join(allowed)}"
    return replace(tool, description=description) if allowed else None


def _shown(response: httpx2.Response) -> dict[str, Any]:
    """Return a response as a model sees it: its status, a few headers, and its body as text."""
    headers = {name: response.headers[name] for name in _SHOWN_HEADERS if name in response.headers}
    is_text = b"\0" not in response.content[:1_024] or (response.charset_encoding or "").startswith("utf-16")
    try:
        body = response.content.decode(response.charset_encoding or "utf-8", errors="replace")
    except (LookupError, ValueError):  # The server named something that is no character set.
        body = response.content.decode(errors="replace")
    body = as_text(body) if is_text else f"({len(response.content):,} bytes that are not text)"
    return {"status": response.status_code, "headers": headers, "body": body}
