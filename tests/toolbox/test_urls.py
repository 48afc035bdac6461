"""Every name here resolves, through a stub, to the test's own server on loopback."""

import gzip
import socket
import ssl
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from callboard import CallboardError
from callboard.toolbox import url_reader
from callboard.toolbox.urls import is_public
from tests.toolbox.pdfs import pdf
from tests.toolbox.site import Site


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    asked = []

    def resolve(host, port, *_, **__):
        asked.append(host := host.decode() if isinstance(host, bytes) else host)
        if host == "missing.test":
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port or 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return asked


@pytest.fixture
def read(site):
    async def read(path, page=1, **options):
        return await url_reader(allow_private=["docs.test"], **options)(
            f"http://docs.test:{site.port}{path}", page
        )

    return read


async def test_an_agent_reads_a_page_after_a_redirect(site, use, lookups):
    page = "<script>x()</script><h1>價格</h1><p>一千元</p>".encode("big5")
    site.put("/old", status=301, location="/new")
    site.put("/new", gzip.compress(page), content_type="text/html; charset=big5", content_encoding="gzip")
    found = await use(
        url_reader(allow_private=["docs.test"]), "read_url", url=f"http://docs.test:{site.port}/old"
    )
    source = f"http://docs.test:{site.port}/new"
    assert found == {"source": source, "page": 1, "pages": 1, "text": "# 價格\n\n一千元"}
    # The name was looked up once for each request, so the address that was checked is the one that was used.
    assert lookups.count("docs.test") == 2
    assert site.requests == [(f"docs.test:{site.port}", "/old"), (f"docs.test:{site.port}", "/new")]


async def test_a_charset_that_is_none_is_passed_over(site, read):
    site.put("/", "很好用", content_type="text/plain; charset=none")
    assert (await read("/"))["text"] == "很好用"


async def test_a_pdf_is_downloaded_once_and_keeps_its_page_numbers(site):
    site.put("/paper", pdf("One", "第二页"), content_type="application/octet-stream")
    read = url_reader(allow_private=["127.0.0.0/8"])
    pages = [await read(f"{site.url}/paper", number) for number in (1, 2)]
    assert [(p["page"], p["pages"], p["text"]) for p in pages] == [(1, 2, "One"), (2, 2, "第二页")]
    assert len(site.requests) == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "inside.test", "内网.test"])
async def test_a_private_address_is_refused_unless_allowed(site, host):
    site.put("/", "private")
    url = f"http://{host}:{site.port}/"
    with pytest.raises(CallboardError, match="private address"):
        await url_reader()(url)
    assert site.requests == []
    for allowed in (True, [host.upper()], ["127.0.0.1"]):
        assert (await url_reader(allow_private=allowed)(url))["text"] == "private"


@pytest.mark.parametrize("host", ["127.0.0.1", "inside.test"])
async def test_a_redirect_is_checked_too(site, read, host):
    site.put("/", status=302, location=f"http://{host}:{site.port}/private")
    with pytest.raises(CallboardError, match="private address"):
        await read("/")
    assert [path for _, path in site.requests] == ["/"]


def test_which_addresses_are_public():
    """Only arithmetic: nothing is contacted."""
    private = "0.0.0.0 10.1.2.3 100.64.0.1 169.254.1.1 172.16.0.1 192.168.0.1 192.0.0.100 224.0.0.1 :: ::1"
    private += " fe80::1 fc00::1 fec0::1 ff0e::1 ::ffff:10.1.2.3 64:ff9b::10.1.2.3 2002:a01:203:: ::10.1.2.3"
    assert [address for address in private.split() if is_public(ip_address(address))] == []
    assert all(is_public(ip_address(address)) for address in ("11.2.3.4", "2400::1", "64:ff9b::11.2.3.4"))


async def test_tls_verifies_the_name_though_the_address_is_pinned(tmp_path, monkeypatch):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=docs.test")
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("docs.test")]), False)
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "site.pem").write_bytes(pem + secret)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "site.pem")
    (tmp_path / "trusted.pem").write_bytes(pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    with Site(tls) as site:
        site.put("/", "safe")
        read = url_reader(allow_private=True)
        assert (await read(f"https://docs.test:{site.port}/"))["text"] == "safe"
        with pytest.raises(CallboardError, match="certificate"):
            await read(f"https://other.test:{site.port}/")


async def test_size_and_time_are_limited(site, read):
    def drip():
        for _ in range(600):
            time.sleep(0.05)
            yield "x"

    site.put("/claimed", content_length=str(2 << 20))
    site.put("/long", lambda: ["x" * (1 << 16)] * 40)
    site.put("/packed", gzip.compress(b"x" * (2 << 20)), content_encoding="gzip")
    site.put("/slow", drip)
    for path in ("/claimed", "/long", "/packed"):
        with pytest.raises(CallboardError, match="larger than 1 MB"):
            await read(path, size_mb=1)
    with pytest.raises(CallboardError, match=r"more than 0\.3 s"):
        await read("/slow", timeout=0.3)


async def test_each_failure_says_what_happened(site, read):
    site.put("/loop", status=302, location="/loop")
    site.put("/file", status=302, location="file:///nothing.txt")
    site.put("/image", bytes(range(32)) * 9)
    site.put("/cut", "short", content_length="99")
    expected = {
        "/loop": "redirects more",
        "/file": "not a web address",
        "/image": "not text",
        "/no": "HTTP 404",
    }
    for path, message in (expected | {"/cut": "failed"}).items():
        with pytest.raises(CallboardError, match=message):
            await read(path)
    expected = {
        "docs.test": "not a web",
        "http://missing.test": "not found",
        "http://a:b@docs.test": "password",
    }
    for url, message in (expected | {"http://docs.test:x": "port"}).items():
        with pytest.raises(CallboardError, match=message):
            await url_reader()(url)
    for allowed in ("docs.test", ["http://docs.test"], [None]):
        with pytest.raises(CallboardError, match="allow_private takes"):
            url_reader(allow_private=allowed)
