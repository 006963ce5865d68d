"""Patches the HTTP session of botocore, to count its retries and to refuse raw calls to Bedrock."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn
from urllib.parse import urlsplit

from agent_utilities.budget.ledger import Ledger
from agent_utilities.budget.threads import run_without_a_loop
from agent_utilities.metering.transport.exchange import exchange, paid_call, posting_caller
from agent_utilities.metering.transport.http import Changes, HttpRequest
from agent_utilities.metering.transport.replies import Tap


def send(httpsession: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return the patch for `URLLib3Session.send`."""

    def patch(session: Any, request: Any) -> Any:
        caller = posting_caller(request.method)
        if caller and (call := paid_call(caller, urlsplit(request.url).path)) and not call.endpoint.fields:
            return run_without_a_loop(exchange(call, _Request(original, session, request)))
        return original(session, request)

    return patch


class _Request(HttpRequest[Any]):
    """A request to one of Bedrock's own APIs, which is neither read nor changed."""

    is_blocking = True

    def __init__(self, send: Callable[..., Any], session: Any, request: Any) -> None:
        self._send, self._session, self._request = send, session, request
        url = urlsplit(request.url)
        self.origin, self.path, self.headers = f"{url.scheme}://{url.netloc}", url.path, {}

    async def send(self, changes: Changes) -> Any:
        return self._send(self._session, self._request)

    def head_of(self, response: Any) -> tuple[int, Mapping[str, str]]:
        return response.status_code, {}

    def never_left(self, error: BaseException) -> bool:
        errors = sys.modules["botocore.exceptions"]
        return isinstance(
            error, errors.EndpointConnectionError | errors.ConnectTimeoutError | errors.ProxyConnectionError
        )

    async def read_body(self) -> NoReturn:
        raise NotImplementedError

    async def read(self, response: Any, ledger: Ledger) -> NoReturn:
        raise NotImplementedError

    def tap(self, response: Any, tap: Tap) -> NoReturn:
        raise NotImplementedError
