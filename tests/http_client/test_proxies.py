"""The proxy variables. A host that is not loopback is only ever sent to a proxy on loopback, or just routed."""

import asyncio
import base64
import os
import traceback

import pytest

from gym_host.http_client.pool import HttpPool, UnreachableError, _resolve_origin_route, _resolve_route

PROXY = "http://proxy.invalid:3128"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)
        _resolve_origin_route.cache_clear()

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    set_variables()
    yield set_variables
    set_variables()


@pytest.mark.parametrize(
    ("values", "url", "proxy"),
    [
        ({"NO_PROXY": "other.invalid"}, "http://model.invalid", None),
        ({"ALL_PROXY": PROXY}, "http://model.invalid", PROXY),
        ({"all_proxy": PROXY}, "https://model.invalid", PROXY),
        ({"HTTP_PROXY": PROXY}, "http://model.invalid", PROXY),
        ({"HTTP_PROXY": PROXY, "NO_PROXY": "other.invalid"}, "https://model.invalid", None),
        ({"HTTPS_PROXY": PROXY, "ALL_PROXY": "socks5://other.invalid"}, "https://model.invalid", PROXY),
        ({"https_proxy": PROXY, "HTTPS_PROXY": "http://other.invalid"}, "https://model.invalid", PROXY),
        ({"https_proxy": "", "ALL_PROXY": PROXY}, "https://model.invalid", PROXY),
        ({"ALL_PROXY": "proxy.invalid:3128"}, "https://model.invalid", PROXY),
        ({"ALL_PROXY": "proxy.invalid"}, "https://model.invalid", "http://proxy.invalid:1080"),
        ({"ALL_PROXY": "[2001:db8::1]:3128"}, "https://model.invalid", "http://[2001:db8::1]:3128"),
        ({"ALL_PROXY": "HTTPS://proxy.invalid/"}, "https://model.invalid", "https://proxy.invalid"),
        ({"ALL_PROXY": "socks5://proxy.invalid", "NO_PROXY": "model.invalid"}, "https://model.invalid", None),
        ({"ALL_PROXY": PROXY, "no_proxy": "other.invalid", "NO_PROXY": "*"}, "https://model.invalid", PROXY),
    ],
)
def test_proxy_is_read_from_the_variable_for_the_scheme(variables, values, url, proxy):
    variables(**values)
    assert _resolve_route(f"{url}/v1") == (url, proxy)


@pytest.mark.parametrize("name", ["NO_PROXY", "no_proxy"])
@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("*", ["model.invalid", "192.0.2.1", "[2001:db8::1]"], []),
        ("model.invalid", ["model.invalid:8000", "a.model.invalid", "MODEL.invalid."], ["amodel.invalid"]),
        ("other, .Model.invalid", ["model.invalid", "a.b.model.invalid"], ["model.invalid.test"]),
        ("model.invalid.", ["model.invalid"], ["invalid"]),
        ("model.invalid:8000", ["model.invalid:8000", "a.model.invalid:8000"], ["model.invalid:800", "model.invalid"]),
        ("model.invalid:443", ["model.invalid", "model.invalid:443"], ["model.invalid:8443"]),
        ("192.0.2.1:8000,192.0.2.7", ["192.0.2.1:8000", "192.0.2.7:1"], ["192.0.2.1:8001", "192.0.2.70"]),
        ("nonsense/8, 192.0.2.1/25", ["192.0.2.127:8000"], ["192.0.2.128", "[2001:db8::1]", "model.invalid"]),
        ("2001:db8::1", ["[2001:db8::1]:8000", "[2001:DB8:0::1]"], ["[2001:db8::2]"]),
        ("[2001:db8::1]:8000,[2001:db8::2]", ["[2001:db8::1]:8000", "[2001:db8::2]:1"], ["[2001:db8::1]:1"]),
        ("2001:db8:1::/48", ["[2001:db8:1::5]"], ["[2001:db8:2::5]", "192.0.2.1"]),
        ("", ["localhost:1", "LOCALHOST", "127.0.0.1:1", "127.8.8.8", "[::1]:1"], ["127.model.invalid"]),
    ],
)
def test_no_proxy_and_loopback_hosts_bypass_the_proxy(variables, name, no_proxy, direct, proxied):
    variables(ALL_PROXY=PROXY, **{name: no_proxy})
    routes = {host: _resolve_route(f"https://{host}/v1")[1] for host in direct + proxied}
    assert routes == dict.fromkeys(direct) | dict.fromkeys(proxied, PROXY)


def test_origin_excludes_the_query(variables):
    variables(ALL_PROXY=PROXY)
    assert _resolve_route("https://model.invalid?key=a/b") == ("https://model.invalid", PROXY)


@pytest.mark.parametrize(
    ("proxy", "words"),
    [
        ("socks5://me:hunter2@proxy.invalid:1080", "ALL_PROXY names a SOCKS proxy"),
        ("SOCKS5H://proxy.invalid", "ALL_PROXY names a SOCKS proxy"),
        ("ftp://me:hunter2@proxy.invalid", "ALL_PROXY must be an address"),
        ("http://me:hunter2/x@proxy.invalid", "percent-encoded"),
        ("hunter2:12#x@proxy.invalid", "percent-encoded"),
        ("http://me:hunter2@[proxy", "ALL_PROXY must be an address"),
        ("http://", "ALL_PROXY must be an address"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_an_error(variables, proxy, words):
    variables(ALL_PROXY=proxy)
    with pytest.raises(UnreachableError, match=words) as raised:
        _resolve_route("https://model.invalid/v1")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.fixture
async def proxy():
    """The address of a proxy that answers plain requests itself and refuses tunnels, and the requests that it got."""
    heads = []

    async def answer(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        status = b"407 No" if heads[-1].startswith("CONNECT") else b"200 OK"
        writer.write(b"HTTP/1.1 %b\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi" % status)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


@pytest.fixture
async def pool():
    pool = HttpPool()
    yield pool
    await pool.close()


@pytest.mark.parametrize(("name", "scheme"), [("ALL_PROXY", "http://"), ("all_proxy", ""), ("http_proxy", "")])
async def test_a_request_reaches_the_proxy_with_its_password(variables, proxy, pool, name, scheme):
    address, heads = proxy
    variables(**{name: f"{scheme}me:hunter2%2F@{address}"}, NO_PROXY="model.invalid:9000")
    assert (await pool.send("GET", "http://model.invalid:8000/v1")).text == "hi"
    assert heads[0].startswith("GET http://model.invalid:8000/v1 ")
    assert f"Proxy-Authorization: Basic {base64.b64encode(b'me:hunter2/').decode()}" in heads[0]


async def test_a_refused_tunnel_does_not_show_the_password(variables, proxy, pool):
    address, heads = proxy
    variables(ALL_PROXY=f"me:hunter2@{address}")
    with pytest.raises(UnreachableError) as raised:
        await pool.send("GET", "https://model.invalid/v1")
    assert heads[0].startswith("CONNECT model.invalid:443 ")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_loopback_request_bypasses_the_proxy(variables, proxy, pool):
    address, heads = proxy
    variables(ALL_PROXY=f"socks5://{address}")
    await pool.send("GET", f"http://{address}/v1")
    assert heads[0].startswith("GET /v1 ")
