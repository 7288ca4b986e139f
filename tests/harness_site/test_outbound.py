import asyncio
import gzip
import socket
import ssl
from datetime import UTC, datetime, timedelta
from functools import partial
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness_site import outbound
from harness_site.config import config
from harness_site.errors import Forbidden, Invalid, Unavailable
from tests.support.web_server import web_server

pytestmark = pytest.mark.anyio


@pytest.fixture
async def lookups(monkeypatch):
    """Every name resolves to loopback, and is noted."""
    asked = []

    async def getaddrinfo(host, port, **_):
        asked.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", getaddrinfo)
    return asked


def test_only_addresses_on_the_open_internet_are_public():
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255
        :: ::1 fe80::1 fd00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"""
    public = "93.184.216.34 172.32.0.1 2606:2800::1 ::ffff:93.184.216.34 64:ff9b::93.184.216.34"
    assert [text for text in f"{private} {public}".split() if outbound.is_public(ip_address(text))] == public.split()


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("", False),
        ("other, Wiki.corp", True),
        ("wiki.corp:8000", True),
        ("wiki.corp:9000", False),
        ("corp", False),
        ("10.0.0.0/8", True),
        ("10.0.0.5", True),
        ("10.0.0.50 ::1", False),
    ],
)
def test_the_owner_allows_a_private_host_by_name_port_or_network(setting, allowed):
    assert outbound.is_allowed("wiki.corp", 8000, ip_address("10.0.0.5"), setting) is allowed


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_loopback_is_refused_by_default_and_never_contacted(host):
    with web_server() as server, pytest.raises(Forbidden, match="HARNESS_ALLOWED_PRIVATE_HOSTS"):
        await outbound.request("GET", f"http://{host}:{server.server_port}/")
    assert server.requests == []


@pytest.mark.parametrize("url", ["", "notes.txt", "file:///notes.txt", "http://", "http://[", "http://a.test:99999"])
def test_what_is_not_a_web_address_is_refused(url):
    with pytest.raises(Invalid, match="http://"):
        outbound.parse_url(url)


async def test_a_name_is_looked_up_once_and_still_sent_as_the_host(website, lookups):
    website.pages["/a?b=1"] = (200, {}, b"hello")
    reply = await outbound.request("GET", f"http://me:pw@docs.test:{website.server_port}/a?b=1")
    assert (reply.text, reply.url, lookups) == ("hello", f"http://docs.test:{website.server_port}/a?b=1", ["docs.test"])
    headers = website.requests[0][2]
    assert (headers["host"], headers["authorization"]) == (f"docs.test:{website.server_port}", "Basic bWU6cHc=")


async def test_a_certificate_is_checked_against_the_name_not_the_pinned_address(lookups, tmp_path, monkeypatch):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=docs.test")
    day, now, pem = timedelta(days=1), datetime.now(UTC), serialization.Encoding.PEM
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("docs.test")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := tmp_path / "website.pem").write_bytes(certificate.public_bytes(pem) + secret)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(file)
    monkeypatch.setattr(outbound, "tls_context", lambda: ssl.create_default_context(cafile=file))
    with web_server(tls) as server:
        monkeypatch.setattr(config, "allowed_private_hosts", server.address)
        assert (await outbound.request("GET", f"https://docs.test:{server.server_port}/")).status == 404
        with pytest.raises(Unavailable, match="certificate"):
            await outbound.request("GET", f"https://other.test:{server.server_port}/")


async def test_each_redirect_is_checked_and_loses_credentials_on_another_host(website, monkeypatch):
    with web_server() as other:
        website.pages = {"/a": (302, {"location": "b"}, b""), "/b": (307, {"location": f"{other.url}/c"}, b"")}
        with pytest.raises(Forbidden):
            await outbound.request("GET", f"{website.url}/a")
        assert other.requests == []

        monkeypatch.setattr(config, "allowed_private_hosts", f"{website.address},{other.address}")
        reply = await outbound.request("GET", f"{website.url}/a", headers={"X-Key": "dummy"})
    assert reply.url == f"{other.url}/c"
    assert (website.requests[-1][2]["x-key"], other.requests[0][2]["x-key"]) == ("dummy", None)


async def test_a_post_is_not_redirected(website):
    website.pages["/"] = (307, {"location": "/"}, b"")

    assert (await outbound.request("POST", website.url, content=b"x")).status == 307
    assert [request[3] for request in website.requests] == [b"x"]


async def test_a_loop_of_redirects_fails(website):
    website.pages["/"] = (307, {"location": "/"}, b"")

    with pytest.raises(Unavailable, match="redirects"):
        await outbound.request("GET", website.url)


async def test_the_limit_counts_bytes_after_decompression(website):
    website.pages["/"] = (200, {"content-encoding": "gzip"}, gzip.compress(b"a" * 5_000_000))
    reply = await outbound.request("GET", website.url, max_bytes=1000)
    assert (reply.body, reply.cut) == (b"a" * 1000, True)


async def test_a_silent_server_times_out(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(config, "allowed_private_hosts", address := f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(Unavailable, match="did not finish"):
            await outbound.request("GET", f"http://{address}", timeout_seconds=0.1)


@pytest.fixture
async def proxy(monkeypatch):
    """The environment's proxy, which forwards nothing. Only the names in `known` can be looked up."""
    known = {"public.test": "93.184.216.34", "inside.test": "127.0.0.1", "127.0.0.1": "127.0.0.1"}

    async def getaddrinfo(host, port, **_):
        if host not in known:
            raise socket.gaierror("Not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (known[host], port))]

    async def connect(loop_connect, factory, host=None, *arguments, **options):
        assert host in (None, "127.0.0.1"), "It went round the proxy."
        return await loop_connect(factory, host, *arguments, **options)

    loop = asyncio.get_running_loop()
    monkeypatch.setattr(loop, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(loop, "create_connection", partial(connect, loop.create_connection))
    with web_server() as server:
        for name, value in {"http_proxy": server.url, "https_proxy": server.address, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        yield server


async def test_a_proxy_is_given_the_hosts_name_only_for_https(proxy):
    for host in ("public.test", "unknown.test"):
        with pytest.raises(Unavailable, match="404"):
            await outbound.request("GET", f"https://{host}/")
    await outbound.request("GET", "http://public.test/a")
    with pytest.raises(Unavailable, match="https://"):
        await outbound.request("GET", "http://unknown.test/")

    assert [each[1] for each in proxy.requests] == ["public.test:443", "unknown.test:443", "http://93.184.216.34/a"]
    assert proxy.requests[-1][2]["host"] == "public.test"


async def test_a_proxy_opens_no_private_host_and_is_not_asked_for_an_allowed_one(proxy, website):
    with pytest.raises(Forbidden):
        await outbound.request("GET", f"https://inside.test:{proxy.server_port}/")
    await outbound.request("GET", website.url)
    assert (len(website.requests), proxy.requests) == (1, [])
