import contextlib
import socket
import time

import pytest

from input_pipeline.errors import DataError
from input_pipeline.storage import web
from tests.storage import http_server


def fetch(url, **options):
    return web.fetch(url, **{"timeout": 10, "max_bytes": 100, "allow_private": True} | options)


def redirect(location):
    return lambda request: request.reply(302, headers={"Location": location})


def raw(data):
    def reply(request):
        request.wfile.write(data)
        request.close_connection = True

    return reply


@contextlib.contextmanager
def dead_link(cause):
    with pytest.raises(DataError, match=cause) as caught:
        yield
    assert caught.type is DataError  # A StorageError would stop the run.


def test_addresses_are_classified():
    private = """
        0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.168.1.1 198.18.0.1
        224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::7f00:1 ::ffff:10.0.0.1 ::ffff:224.0.0.1
        64:ff9b::a00:1 2002:7f00:1:: 2001::1 fc00::1 fe80::1%lo fec0::1 ff0e::1
    """
    public = ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
    assert list(filter(web.is_public, private.split() + public)) == public


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_private_address_is_never_connected_to(server, host):
    with dead_link("private or reserved"):
        fetch(f"http://{host}:{server.server_port}/a", allow_private=False)
    server.files["/a"] = b"image"
    assert fetch(f"{server.url}/a") == b"image"
    assert server.connections == 1


def test_redirect_is_checked_too(server):
    # Both servers are on loopback, so the rule here lets the first one alone through.
    with contextlib.ExitStack() as stack:
        try:
            inner = stack.enter_context(http_server.serve("127.0.0.2"))
        except OSError:
            pytest.skip("only one loopback address")
        inner.files["/a"] = b"image"
        server.route = redirect(f"{inner.url}/a")
        with dead_link("private or reserved"):
            web._fetch(server.url, 10, 100, lambda address: address == "127.0.0.1")
        assert fetch(server.url) == b"image"
        assert (server.connections, inner.connections) == (2, 1)


def test_odd_characters_and_relative_redirects(server):
    server.files["/d/é b.jpg"] = b"x" * 100
    server.script = [redirect("%C3%A9 b.jpg?x=1")]
    assert fetch(f" {server.url}/d/ü ?q=a b#part\n") == b"x" * 100
    assert [path for _, path, _ in server.seen] == [
        "/d/%C3%BC%20?q=a%20b",
        "/d/%C3%A9%20b.jpg?x=1",
    ]


def test_chunked_body(server):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    server.script = [raw(head + b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n"), raw(head + b"2\r\nab\r\n")]
    assert fetch(server.url) == b"abc"
    with dead_link("broken reply"):
        fetch(server.url)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (404, "HTTP 404"),
        (503, "HTTP 503"),
        (redirect("/again"), "too many redirects"),
        (redirect("file:///picture.jpg"), "not an http or https URL"),
        (lambda request: request.reply(200, b"x" * 50, cut=10), "ended after 10 of 50"),
        (lambda request: request.reply(200, b"x" * 101, cut=0), "larger than 100"),
        (raw(b"HTTP/1.0 200 OK\r\n\r\n" + b"x" * 101), "larger than 100"),
        (raw(b"nonsense\r\n"), "broken reply"),
        (lambda request: request.reset(), "broken reply|reset"),
    ],
)
def test_dead_links_are_bad_records(server, step, cause):
    server.script = [step] * 9
    with dead_link(f"^{server.url}/a: .*({cause})"):
        fetch(f"{server.url}/a?signature=hidden")


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1/a", "http://", "http://[", "http://a..b/"])
def test_malformed_links_are_bad_records(url):
    with dead_link(": "):
        fetch(url)


def test_closed_port_and_failed_tls_are_bad_records(server):
    with socket.socket() as unused, dead_link("refused"):
        unused.bind(("127.0.0.1", 0))
        fetch(f"http://127.0.0.1:{unused.getsockname()[1]}/")
    with dead_link("SSL|took over"):
        fetch(server.url.replace("http", "https"), timeout=1)


@pytest.mark.parametrize("head", [b"HTTP/1.0 200 OK\r\nSlow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_time_limit_holds_against_a_trickle(server, head):
    def trickle(request):
        raw(head)(request)
        for _ in range(90):
            request.wfile.write(b"x")
            time.sleep(0.05)

    server.script = [trickle]
    with dead_link("took over 0.2 s"):
        fetch(server.url, timeout=0.2)
