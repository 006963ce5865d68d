"""What is in scope. A stand-in transport and resolver take the place of the network."""

import posixpath
import re
from urllib.parse import unquote

import httpx2
import pytest
from hypothesis import given, settings, strategies as st

from agent_utilities import ConfigurationError, Credential, Gateway, LoopGuards, Retry, ScopeDenied, UrlScope, run_graph
from tests.clock import run_virtually
from tests.helpers import attempts, done, in_a_step, output
from tests.site import API, Page, Remote, redirect

PUBLIC = "93.184.215.14"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def send(url, method="GET", *, addresses=(PUBLIC,), pages=(), **scopes):
    """The result, and the requests that went out."""
    remote = Remote(*pages)

    async def resolver(host, port):
        return addresses(host) if callable(addresses) else addresses

    gateway = remote.gateway(**{"read": [], "write": [], "resolver": resolver} | scopes)
    return run_virtually(in_a_step(lambda run: run.http.request(method, url), gateway)), remote.requests


@pytest.mark.parametrize(
    ("prefix", "url", "is_allowed"),
    [
        (f"{API}/v1/", f"{API}/v1", True),
        (f"{API}/v1", f"{API}/v1/a?next=/../b#c", True),
        (f"{API}/v1", "HTTPS://API.Example.TEST.:443/%76%31/a", True),
        (f"{API}/v1", "https://me:pw@api.example.test/x/../v1", True),
        (f"{API}/v1", f"{API}/v1/group%2Fproject", True),
        (f"{API}/v1", f"{API}/v1/a..b/100%25", True),
        ("https://bücher.test/ü", "https://xn--bcher-kva.test/%c3%bc", True),
        ("http://[2001:DB8:0::1]:81", "http://[2001:db8::1]:81/a", True),
        ("https://*.example.test", "https://a.b.example.test/", True),
        ("https://*.example.test", "https://example.test/", False),
        ("https://*.example.test", "https://badexample.test/", False),
        ("https://*.example.test", "https://evil.test\\.example.test/", False),
        ("https://*", "http://example.test/", False),
        ("*", "http://example.test/", True),
        ("*", "https://example.test:8443/", False),
        ("*", "ftp://example.test/", False),
        ("*", "file:///etc/passwd", False),
        *(
            (f"{API}/v1", url, False)
            for url in [
                *(f"{API}{path}" for path in ("/v10", "/V1", "/", "//v1", "/v1%2Fa", "/v1/..", "/v1/%2e%2E/b")),
                *(f"{API}/v1/{up}b" for up in ("..%2f", "..\\", "..;/", "%252e%252e/", "%ef%bc%8e./", "..%00/")),
                "http://api.example.test/v1",
                f"{API}:444/v1",
                f"{API}:0/v1",
                f"{API}.evil.test/v1",
                f"{API}@evil.test/v1",
                "/v1",
            ]
        ),
    ],
)
def test_a_url_is_normalised_and_matched_on_whole_segments(prefix, url, is_allowed):
    result, sent = send(url, read=[prefix])
    assert len(sent) == is_allowed, result.error
    assert isinstance(result.exception, ScopeDenied) == (not is_allowed), result.error


@pytest.mark.parametrize(
    ("method", "path", "is_allowed"),
    [
        *(
            (method, "/r", method in ("GET", "HEAD", "OPTIONS"))
            for method in ("GET", "HEAD", "OPTIONS", "POST", "QUERY")
        ),
        *((method, "/w", method != "GET") for method in ("GET", "POST", "DELETE")),
        *((method, "/p", method == "POST") for method in ("POST", "DELETE")),
    ],
)
def test_read_and_write_are_apart(method, path, is_allowed):
    write = [f"{API}/w", UrlScope(url=f"{API}/p", methods=["post"])]
    _, sent = send(API + path, method, read=[f"{API}/r"], write=write)
    assert len(sent) == is_allowed


PIECES = [
    "v1",
    "admin",
    "Admin",
    "a",
    ".",
    "..",
    "%2e",
    "%2E%2e",
    ".%2e",
    "%252e%252e",
    "..;x",
    "",
    "%61dmin",
    "admin;x",
]
SEPARATORS = ["/"] * 6 + ["%2f", "%5C", "\\", "%252F"]
paths = st.lists(st.tuples(st.sampled_from(SEPARATORS), st.sampled_from(PIECES)), max_size=6).map(
    lambda parts: "/v1" + "".join(separator + piece for separator, piece in parts)
)


def readings(path):
    """What different servers would take a path for."""
    for decoded in (path, unquote(path), unquote(unquote(path))):
        for slashed in (decoded, decoded.replace("\\", "/")):
            for bare in (slashed, re.sub(";[^/]*", "", slashed)):
                yield posixpath.normpath(bare) + "/"


@seeded
@given(paths)
def test_no_server_could_read_a_sent_path_as_outside_its_scope(path):
    _, sent = send(API + path, read=[f"{API}/v1"])
    for request in sent:
        for reading in readings(request.url.raw_path.decode()):
            assert reading.startswith("/v1/")


@seeded
@given(paths)
def test_no_spelling_gets_round_an_approval(path):
    _, sent = send(API + path, read=[API], approve=[f"{API}/v1/admin"])
    for request in sent:
        for reading in readings(request.url.raw_path.decode()):
            assert not reading.lower().startswith("/v1/admin/")


names = st.text("abcXYZ019-_~", min_size=1, max_size=5)


@seeded
@given(st.lists(names, max_size=3), st.lists(names, max_size=3), st.randoms(use_true_random=False))
def test_every_spelling_of_a_url_matches_as_its_plain_form_does(prefix, path, random):
    def respelt(segments):
        host = "".join(random.choice([char, char.upper()]) for char in "https://api.example.test")
        parts = [
            random.choice(["/", "/./", "/x/../", "/x/%2E%2e/"])
            + "".join(random.choice([char, f"%{ord(char):02x}"]) for char in segment)
            for segment in segments
        ]
        return host + random.choice(["", ":443", "."]) + "".join(parts) + random.choice(["", "/"])

    path = [*prefix, *path] if random.random() < 0.5 else path
    is_under_prefix = path[: len(prefix)] == prefix
    _, sent = send(respelt(path), read=[respelt(prefix)])
    assert len(sent) == is_under_prefix


def test_the_open_web_connects_to_the_address_that_was_checked():
    answers = iter([[PUBLIC], ["127.0.0.1"]])
    result, [sent] = send("https://news.test/a", read=["*"], addresses=lambda host: next(answers))
    assert str(sent.url) == f"https://{PUBLIC}/a"
    assert sent.headers["host"] == "news.test"
    assert sent.extensions["sni_hostname"] == "news.test"
    assert str(output(result).url) == "https://news.test/a"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.8", "192.168.1.1", "169.254.0.9", "100.64.0.1", "0.0.0.0", "224.0.0.1", "192.0.0.9"),
        *("::1", "fd00::1", "fe80::1", "::ffff:10.0.0.8", "64:ff9b::a00:8", "2002:a00:8::", "::a00:8", "ff0e::1"),
    ],
)
def test_the_open_web_never_covers_an_address_that_is_not_public(address):
    literal = f"[{address}]" if ":" in address else address
    for url, addresses in (("https://news.test", [PUBLIC, address]), (f"https://{literal}", [PUBLIC])):
        result, sent = send(url, read=["*"], addresses=addresses)
        assert attempts(result) == ["denied"]
        assert sent == []
        assert result.metadata.usage.external_attempts == 0


@pytest.mark.parametrize("first", [redirect("https://inside.test/"), Page(503)])
def test_each_hop_and_each_retry_is_resolved_and_checked_again(first):
    answers = iter([[PUBLIC], ["10.0.0.8"]])
    result, sent = send("https://news.test", read=["*"], pages=[first], addresses=lambda host: next(answers))
    assert attempts(result) == [first.status, "denied"]
    assert len(sent) == 1


def test_a_host_that_is_named_may_be_private_beside_the_open_web():
    _, sent = send("https://10.0.0.8/a", read=["*", "https://10.0.0.8"])
    assert len(sent) == 1


def test_a_name_that_does_not_resolve_is_a_counted_failure_to_connect():
    result, sent = send("https://news.test", "POST", write=["*"], addresses=[])
    assert type(result.exception) is httpx2.ConnectError
    assert sent == []
    assert result.metadata.usage.external_attempts == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gateway(read=[API, "api.example.test"]), r"read\[1\]='api.example.test'.*http://"),
        (lambda: Gateway(read=API), "read=.*tuple"),
        (lambda: Gateway(write=[f"{API}/v1/*"]), r"write\[0\].*prefix already"),
        (lambda: Gateway(write=["https://api.*.test"]), r"write\[0\].*first label"),
        (lambda: Gateway(approve=[f"{API}?a=1"]), r"approve\[0\].*query"),
        (lambda: Gateway(ask=["https://me:hunter22@a.test"]), r"ask\[0\].*user info"),
        (lambda: Gateway(write=[API], approve=[API + "/users/{id}/pay"]), r"approve\[0\].*placeholder"),
        (lambda: Gateway(write=[API], approve=["http://api.example.test"]), r"approve\[0\].*marks nothing"),
        (lambda: Gateway(write=[f"{API}/v1"], approve=[f"{API}/pay"]), r"approve\[0\].*marks nothing"),
        (lambda: Gateway(write=[API], approve=[UrlScope(url=API, methods=["PSOT"])]), "PSOT.*marks nothing"),
        (lambda: UrlScope(API), r"UrlScope\(url=\.\.\.\)"),
        (lambda: Gateway(read=["https://"]), r"read\[0\].*host"),
        (lambda: Gateway(read=["https://a.test:99999"]), r"read\[0\].*port"),
        (lambda: Gateway(read=["ftp://a.test"]), r"read\[0\].*http://"),
        (lambda: Gateway(read=[UrlScope(url=API, methods=["PUT"])]), r"read\[0\].*belong in write"),
        (lambda: Gateway(read=[{"url": API, "method": "GET"}]), r"read\[0\].*Did you mean methods"),
        (lambda: Gateway(reads=[API]), "Did you mean read"),
        (lambda: Gateway(timeout_seconds=0), "timeout_seconds=0"),
        (lambda: Gateway(approver="me"), "approver="),
        (lambda: Gateway(transport=httpx2.BaseTransport()), "transport="),
        (lambda: Gateway(write_retry=Retry(statuses=[504])), "write_retry.*may have happened"),
        (lambda: Gateway(read_retry={"attempts": 0}), "read_retry.*attempts=0"),
        (lambda: Retry(delays=[1, float("nan")]), r"delays\[1\]"),
        (lambda: Retry(delays=[]), "delays="),
        (lambda: Retry(statuses=[200]), r"statuses\[0\]"),
        (lambda: UrlScope(url=API, methods=[]), "methods="),
        (lambda: UrlScope(url=API, max_request_bytes=-1), "max_request_bytes"),
        (lambda: Credential(url="https://*", headers={"x-key": "hunter22"}), "whole web"),
        (lambda: Credential(url=API, headers={"x-key": "hunter22\r\nx: y"}), r"headers\['x-key'\].*one line"),
        (lambda: Credential(url=API, headers="hunter22"), "headers is refused"),
        (lambda: Credential(url=API), "headers or params"),
        (lambda: Gateway(credentials={"api": "hunter22"}), r"credentials\['api'\]"),
    ],
)
def test_a_malformed_gateway_is_refused_by_field_and_shows_no_secret(make, message):
    with pytest.raises(ConfigurationError, match=message) as raised:
        make()
    assert "hunter22" not in str(raised.value)


def test_a_copy_of_a_gateway_keeps_the_rest():
    gateway = Gateway(read=[API], credentials={"api": Credential(url=API, headers={"x-key": "hunter22"})})
    copy = gateway.model_copy(update={"write": [API]})
    assert copy.read == gateway.read
    assert copy.write == gateway.read
    assert copy.credentials == gateway.credentials


def test_run_graph_takes_only_a_gateway():
    with pytest.raises(ConfigurationError, match="gateway must be of type Gateway"):
        run_virtually(run_graph(done, "go", gateway=LoopGuards()))
