"""Proxy selection from the environment variables that curl reads."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

_DEFAULT_PORTS = {"http": 80, "https": 443}
_DEFAULT_PROXY_PORT = 1080  # as in curl


class InvalidProxyError(Exception):
    """The message names the variable and never quotes it, since it may hold a password."""


def get_proxy_url(origin: str) -> str | None:
    """Return the proxy URL for `origin`, or `None` for a direct connection."""
    target, proxies = urlsplit(origin), getproxies()
    scheme = target.scheme if target.scheme in proxies else "all"
    if scheme not in proxies or _is_direct(target, proxies.get("no", "")):
        return None
    return _parse_proxy_url(proxies[scheme].strip(), f"{scheme.upper()}_PROXY")


def _is_direct(target: SplitResult, no_proxy: str) -> bool:
    host = (target.hostname or "").removesuffix(".")
    port = target.port or _DEFAULT_PORTS.get(target.scheme)
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or any(proxy_bypass(f"{name}:{port}") for name in (host, f"{host}."))
    for entry in no_proxy.split(","):  # urllib compares text, so it does not support CIDR ranges
        with suppress(ValueError):
            if address in ip_network(entry.strip(), strict=False):
                return True
    return address.is_loopback or bool(proxy_bypass(f"[{host}]:{port}" if address.version == 6 else f"{host}:{port}"))


def _parse_proxy_url(value: str, variable: str) -> str:
    if value.lower().startswith(("socks://", "socks4://", "socks4a://", "socks5://", "socks5h://")):
        raise InvalidProxyError(
            f"{variable} names a SOCKS proxy, which gym-host cannot use; name an HTTP proxy or add the host to NO_PROXY"
        )
    with suppress(ValueError):
        proxy = urlsplit(value if "://" in value else f"http://{value}")
        port = "" if proxy.port or "://" in value else f":{_DEFAULT_PROXY_PORT}"
        # With a bare "/", "?" or "#" in a password, its first part would be taken for the proxy's name.
        if proxy.scheme in _DEFAULT_PORTS and proxy.hostname and value.count("@") == proxy.netloc.count("@"):
            return f"{proxy.scheme}://{proxy.netloc}{port}"
    raise InvalidProxyError(
        f"{variable} must be an address such as http://proxy.example:3128, with any password in it percent-encoded"
    )
