"""Scripted web sites: one on loopback, and one behind a stand-in transport for the virtual clock."""

import asyncio
import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from agent_utilities import Gateway, Retry

API = "https://api.example.test"


@dataclass
class Page:
    status: int = 200
    body: object = b"ok"  # Bytes, JSON data, or an iterator of chunks.
    headers: dict = field(default_factory=dict)
    missing: int = 0  # Bytes that are announced and never sent.
    seconds: float = 0


DROP, HANG = Page(0), Page(-1)
"""The request is received, and then the connection is closed, or nothing more happens."""
REFUSE = Page(-2)
"""For `Remote`: no connection opens."""


def redirect(location, status=302):
    return Page(status, b"", {"location": location})


@dataclass
class Hit:
    method: str
    path: str
    headers: httpx2.Headers
    body: bytes
    at: float = 0


class _Scripted:
    """Gives its pages in turn, and then the last again and again. A page can be a function of the request."""

    def __init__(self, *pages):
        self.hits, self._pages, self._lock = [], pages or [Page()], threading.Lock()

    @property
    def seen(self):
        return [f"{hit.method} {hit.path}" for hit in self.hits]

    def page_for(self, hit):
        with self._lock:
            self.hits.append(hit)
            page = self._pages[min(len(self.hits), len(self._pages)) - 1]
        return page(hit) if callable(page) else page


class Site(_Scripted):
    def __init__(self, *pages, tls=None):
        super().__init__(*pages)
        self.is_closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.site, self.port = self, self._server.server_port
        self._server.socket.listen(128)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def gateway(self, **options):
        quick = Retry(delays=[0])
        defaults = {"read": [self.url], "write": [self.url], "read_retry": quick, "idempotent_retry": quick}
        return Gateway(**defaults | options)

    def close(self):
        self.is_closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def answer(self):
        site, body = self.server.site, self.rfile.read(int(self.headers.get("content-length", 0)))
        page = site.page_for(Hit(self.command, self.path, httpx2.Headers(self.headers.items()), body))
        site.is_closing.wait(30 if page is HANG else page.seconds)
        data = json.dumps(page.body).encode() if isinstance(page.body, dict | list) else page.body
        self.close_connection = page.status <= 0 or page.missing or not isinstance(data, bytes)
        if page.status > 0:
            self.send_response(page.status)
            length = {"content-length": len(data) + page.missing} if isinstance(data, bytes) else {}
            for name, value in (length | page.headers).items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in [] if self.command == "HEAD" else [data] if length else data:
                self.wfile.write(chunk)

    do_GET = do_HEAD = do_OPTIONS = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


class Remote(_Scripted):
    """It opens no connection."""

    def __init__(self, *pages):
        super().__init__(*pages)
        self.requests = []

    def gateway(self, **options):
        return Gateway(**{"read": [API], "write": [API], "transport": httpx2.MockTransport(self._answer)} | options)

    @property
    def times(self):
        return [hit.at for hit in self.hits]

    async def _answer(self, request):
        self.requests.append(request)
        now = asyncio.get_running_loop().time()
        page = self.page_for(Hit(request.method, request.url.raw_path.decode(), request.headers, request.content, now))
        await asyncio.sleep(1e6 if page is HANG else page.seconds)
        if page is DROP or page is REFUSE:
            raise httpx2.ReadError("dropped") if page is DROP else httpx2.ConnectError("refused")
        body = {"json": page.body} if isinstance(page.body, dict | list) else {"content": page.body}
        return httpx2.Response(page.status, headers=page.headers, **body)
