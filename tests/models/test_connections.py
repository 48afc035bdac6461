"""Below the protocols: keep-alive, framing, TLS and proxies."""

import asyncio
import contextlib
import gzip
import json
import logging
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
import zlib
from dataclasses import dataclass

import pytest

from callboard import Agent, CallboardError, Runner
from callboard.models import ContextLengthError, ModelError, UnavailableError, load_model
from callboard.models.base import close_connections
from callboard.people import Webhook
from callboard.testing import ScriptedModel
from callboard.toolbox import mcp_tools
from tests.models.server import ModelServer, chat, delta, error, sse
from tests.models.wire import HI

BODY = json.dumps(chat("你好")({}).body, ensure_ascii=False).encode()
OK = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)
ASK = """
import asyncio, socket, sys
from callboard.models import ModelError, load_model

resolve = socket.getaddrinfo  # every name is this machine's
socket.getaddrinfo = lambda _, *rest, **more: resolve("127.0.0.1", *rest, **more)

async def main():
    model = load_model("openai-chat:m", base_url=sys.argv[1], retries=0)
    try:
        print(await model.generate("Hi"), await model.generate("Hi"))
    except ModelError as error:
        print(error)

asyncio.run(main())
"""


@contextlib.asynccontextmanager
async def serving(handle):
    """A server that speaks in bytes. It gives its URL."""

    async def connected(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            await handle(reader, writer)

    server = await asyncio.start_server(connected, "127.0.0.1", 0)
    with contextlib.closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def request_from(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
    return head


def replying(reply):
    async def handle(reader, writer):
        await request_from(reader)
        writer.write(reply)

    return serving(handle)


def model_at(url, **options):
    return load_model("openai-chat:m", base_url=url, retries=0, **options)


async def ask_in_new_process(url, **environment):
    """The proxy and the certificates are read from the environment, once."""
    clean = {name: value for name, value in os.environ.items() if not re.search(r"(?i)proxy|^SSL_", name)}
    command = [sys.executable, "-W", "error", "-c", ASK, url]
    done = await asyncio.to_thread(
        subprocess.run, command, env=clean | environment, capture_output=True, text=True
    )
    assert not done.stderr
    return done.stdout.strip()


async def test_one_connection_serves_request_after_request(server):
    model = server.model()
    await model.generate("Hi")
    await model.complete(HI, lambda text: None)
    await model.generate("Hi")
    assert len({request.port for request in server.requests}) == 1


@pytest.mark.parametrize("goodbye", [b"", b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n"])
async def test_a_connection_that_the_server_has_ended_costs_no_retry(goodbye):
    answered, ended = asyncio.Event(), asyncio.Event()

    async def handle(reader, writer):
        await request_from(reader)
        writer.write(OK)
        await answered.wait()
        writer.write(goodbye)
        writer.write_eof()
        await asyncio.sleep(0.05)  # for the goodbye to arrive
        ended.set()
        await reader.read()

    async with serving(handle) as url:
        assert await model_at(url).generate("Hi") == "你好"
        answered.set()
        await ended.wait()
        assert await model_at(url).generate("Hi") == "你好"


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Encoding: GZIP\r\n\r\n" + gzip.compress(BODY),
        OK + b"HTTP/1.1 500 Nobody asked\r\n\r\n",
        b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip, identity\r\n\r\n" + gzip.compress(BODY),
        b"HTTP/1.0 200 OK\r\nContent-Encoding: deflate\r\n\r\n" + zlib.compress(BODY, wbits=-15),
    ],
    ids=["until closed", "continue", "gzip", "more than asked", "two codings", "raw deflate"],
)
async def test_each_framing_is_read_and_leaves_nothing_for_the_next_request(reply):
    async with replying(reply) as url:
        model = load_model("openai-chat:m", base_url=url, retries=1)
        assert [await model.generate("Hi"), await model.generate("Hi")] == ["你好", "你好"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "the server hung up"),
        (OK[:-5], "the server hung up"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "illegal status line"),
        (b"HTTP/1.1 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + BODY, "decompressing"),
    ],
    ids=["nothing", "too short", "not HTTP", "not gzip"],
)
async def test_a_broken_reply_is_named(reply, cause):
    async with replying(reply) as url:
        with pytest.raises(UnavailableError, match=f"The connection broke: .*{cause}"):
            await model_at(url).generate("Hi")


@pytest.mark.parametrize("goodbye", [b"", b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n"])
async def test_a_goodbye_that_came_while_the_loop_was_blocked_costs_no_retry(goodbye):
    connections = []

    async def handle(reader, writer):
        connections.append(writer.get_extra_info("socket").dup())
        await request_from(reader)
        writer.write(OK)
        await reader.read()

    async with serving(handle) as url:
        model = model_at(url)
        assert await model.generate("Hi") == "你好"
        connections[0].sendall(goodbye)
        connections[0].shutdown(socket.SHUT_WR)
        time.sleep(0.05)
        assert await model.generate("Hi") == "你好"
    for connection in connections:
        connection.close()


async def test_long_headers_may_come_in_pieces():
    async def handle(reader, writer):
        await request_from(reader)
        reply = OK.replace(b"\r\n", b"\r\nset-cookie: " + b"a" * 20_000 + b"\r\n", 1)
        writer.write(reply[:18_000])
        await asyncio.sleep(0.05)
        writer.write(reply[18_000:])

    async with serving(handle) as url:
        assert await model_at(url).generate("Hi") == "你好"


async def test_a_host_with_a_foreign_letter_is_not_taken_for_another(server, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("127.0.0.1", *rest, **more))
    await model_at(server.url.replace("127.0.0.1", "straße.test")).generate("Hi")
    assert server.requests[0].headers["host"].startswith("xn--strae-oqa.test:")


async def test_a_refusal_that_comes_before_the_request_is_all_sent_is_heard():
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")
        while await reader.read(2**20):  # discards the rest, as nginx does
            pass

    async with serving(handle) as url:
        with pytest.raises(ContextLengthError, match="HTTP 413"):
            await model_at(url).generate("x" * 20_000_000)


async def test_a_server_that_stops_reading_the_request_counts_as_silent():
    given_up = asyncio.Event()

    async with serving(lambda reader, writer: given_up.wait()) as url:
        with pytest.raises(UnavailableError, match=r"silent for 0\.2 s"):
            await model_at(url, timeout=0.2).generate("x" * 20_000_000)
        given_up.set()


async def test_an_error_page_is_read_in_its_own_charset():
    page = b"HTTP/1.0 400 Bad\r\nContent-Type: text/html; charset=GBK\r\n\r\n" + "参数错误".encode("gbk")
    async with replying(page) as url:
        with pytest.raises(ModelError, match="HTTP 400: 参数错误"):
            await model_at(url).generate("Hi")


async def test_an_address_may_hold_chinese_and_spaces(server):
    await model_at(f"{server.url}/模型 一/a%2Fb?区=东").generate("Hi")
    assert (
        server.requests[0].path
        == "/%E6%A8%A1%E5%9E%8B%20%E4%B8%80/a%2Fb/chat/completions?%E5%8C%BA=%E4%B8%9C"
    )
    assert server.requests[0].headers["host"] == server.url.removeprefix("http://")


async def test_a_header_that_http_does_not_allow_is_not_tried_again(server):
    with pytest.raises(ModelError, match="cannot be sent: Illegal header name"):
        await server.model(headers={"two words": "x"}).generate("Hi")
    assert not server.requests


@pytest.fixture
def secure(tmp_path):
    """A model server with a certificate of its own, for localhost and models.test."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    files = ["-addext", "subjectAltName=DNS:localhost,DNS:models.test", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = ModelServer(chat("Hello"))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url, server.trust = f"https://localhost:{server.server_port}", {"SSL_CERT_FILE": str(certificate)}
    with server:
        yield server


async def test_tls_needs_a_trusted_certificate_for_the_very_name(secure):
    assert "Cannot connect: [SSL: CERTIFICATE_VERIFY_FAILED]" in await ask_in_new_process(secure.url)
    by_number = secure.url.replace("localhost", "127.0.0.1")
    assert "mismatch" in await ask_in_new_process(by_number, **secure.trust)
    assert "SSL_CERT_FILE" in await ask_in_new_process(secure.url, SSL_CERT_FILE="missing.pem")
    assert not secure.requests
    assert await ask_in_new_process(secure.url, **secure.trust) == "Hello Hello"
    assert len({request.port for request in secure.requests}) == 1


async def relay(reader, writer, port):
    async def pipe(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))


async def test_the_environments_proxy_is_used_except_for_the_hosts_in_no_proxy(secure):
    asked, url = [], secure.url.replace("localhost", "models.test")

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await relay(reader, writer, secure.server_port)

    async with serving(tunnel) as proxy:
        environment = secure.trust | {"HTTPS_PROXY": proxy}
        assert await ask_in_new_process(url, **environment, NO_PROXY="models.test") == "Hello Hello"
        assert not asked
        assert await ask_in_new_process(url, **environment) == "Hello Hello"
    assert asked == [[b"CONNECT", b"models.test:%d" % secure.server_port]]


@pytest.fixture
def use_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda url: monkeypatch.setenv("ALL_PROXY", url)


async def test_a_socks_proxy_is_used(server, use_proxy):
    asked = []

    async def socks(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        asked.append(await reader.readexactly((await reader.readexactly(5))[-1]))
        await reader.readexactly(2)
        writer.write(b"\5\0\0\1" + bytes(6))
        await relay(reader, writer, server.server_port)

    async with serving(socks) as proxy:
        use_proxy(proxy.replace("http", "socks5"))
        assert await model_at("http://models.test").generate("Hi") == "Hello"
        await close_connections()
    assert asked == [b"models.test"]


async def test_a_proxy_that_does_not_work_is_named_without_its_password(use_proxy):
    use_proxy("ftp://me:hunter22@127.0.0.1")
    with pytest.raises(ModelError, match="proxy settings in the environment do not work") as caught:
        await model_at("http://models.test").generate("Hi")
    assert "hunter22" not in str(caught.value)

    async def not_socks(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        await reader.read()

    async with serving(not_socks) as proxy:
        use_proxy(proxy.replace("http", "socks5"))
        with pytest.raises(UnavailableError):
            await model_at("http://models.test").generate("Hi")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "LOCALHOST"])
async def test_a_loopback_address_never_goes_through_a_proxy(server, use_proxy, host):
    with ModelServer(chat("From the proxy")) as proxy:
        use_proxy(proxy.url)
        assert await model_at(server.url.replace("127.0.0.1", host)).generate("Hi") == "Hello"
        assert await model_at("http://models.test").generate("Hi") == "From the proxy"


async def test_a_key_in_the_address_reaches_no_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    await model_at(f"{server.url}/v1?key=hunter22").generate("Hi")
    assert server.requests[0].path.endswith("?key=hunter22") and "hunter22" not in caplog.text


async def test_closing_ends_idle_connections_and_spares_requests_in_flight():
    hung_up = asyncio.Event()

    async def handle(reader, writer):
        await request_from(reader)
        writer.write(OK)
        await reader.read()
        hung_up.set()

    started, go_on = asyncio.Event(), threading.Event()
    with ModelServer(sse(delta(content="Hel"), go_on.wait, delta("stop", content="lo"))) as busy:
        async with serving(handle) as url:
            await model_at(url).generate("Hi")
            in_flight = asyncio.create_task(model_at(busy.url).complete(HI, lambda _: started.set()))
            await started.wait()
            await close_connections()
            await hung_up.wait()
            go_on.set()
            assert (await in_flight).message.text == "Hello"
            assert await model_at(url).generate("Hi") == "你好"


def test_closing_when_nothing_was_sent_imports_no_client():
    program = (
        "import asyncio, sys; from callboard.models.base import close_connections;"
        "asyncio.run(close_connections()); print('httpx2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("proxy", ["socks://127.0.0.1:{port}", "http://127.0.0.1:{port}"])
async def test_webhooks_and_mcp_reach_loopback_directly_and_a_401_names_the_token(server, use_proxy, proxy):
    server.script(error(401))
    with ModelServer(chat("From the proxy")) as other:
        use_proxy(proxy.format(port=other.server_port))
        with pytest.raises(CallboardError, match="HTTP 401"):
            await Webhook(server.url, secret="secret")(SimpleNotice())
        agent = Agent("a", model=ScriptedModel("Hi"), tools=[mcp_tools(f"{server.url}/mcp")])
        async with Runner(agent, store="memory") as runner:
            assert "(HTTP 401): the token" in (await runner.run("Hi")).reason
        assert not other.requests


@dataclass
class SimpleNotice:
    id: str = "n1"
