"""The client of an OpenEnv server: its URL, credentials and proxy, and the classification of connection errors."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from gym_host import ConfigurationError, EpisodeError
from gym_host_openenv.remote.settings import RemoteSettings

if TYPE_CHECKING:
    from aiohttp import ClientSession, ClientWebSocketResponse

Json = dict[str, Any]

_CONNECT_TIMEOUT_SECONDS = 10
_MAX_REPLY_BYTES = 100 * 2**20  # as in OpenEnv's own client
_MIN_ERROR_SECRET_LENGTH = 4
_MIN_REPLY_SECRET_LENGTH = 16  # a shorter header, such as a tenant's name, may also be a word of the task
_MAX_QUOTED_LENGTH = 1000
_KEY_ADVICE = "set OPENENV_API_KEY, or --set headers.NAME=VALUE"


class CapacityError(Exception):
    """The server has reached its session limit."""


class ServerClient:
    """One worker's HTTP client for the server."""

    def __init__(self, settings: RemoteSettings) -> None:
        self.label = f"the OpenEnv server at {settings.url}"
        self.timeout = settings.timeout
        self._url = settings.url
        self._proxy = _get_proxy_url(settings.url)
        self._has_connected = False
        key = settings.api_key.get_secret_value()
        custom_headers = {name.title(): value.get_secret_value() for name, value in settings.headers.items()}
        self._headers = ({"Authorization": f"Bearer {key}"} if key else {}) | custom_headers
        password = urlsplit(self._proxy or "").password or ""
        values = [*self._headers.values(), password, unquote(password)]
        secrets = {form for value in values for form in (value, value.rpartition(" ")[2])}
        self._secrets = sorted({*secrets, *(json.dumps(secret)[1:-1] for secret in secrets)}, key=len, reverse=True)
        self._http: ClientSession

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        import aiohttp

        redirects = aiohttp.TraceConfig()
        redirects.on_request_redirect.append(self._reject_redirect)
        context = ssl.create_default_context() if self._url.startswith("https:") else True
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=context),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_SECONDS),
            trace_configs=[redirects],
        ) as self._http:
            yield

    async def fetch_schema(self) -> Json:
        """Fetch `/schema`. This is the first request, so any failure is a `ConfigurationError`."""
        import aiohttp

        try:
            schema = await self._get_json("/schema")
        except aiohttp.ClientResponseError as error:
            advice = {401: _KEY_ADVICE, 403: _KEY_ADVICE}.get(error.status, "check --set url, and that it has started")
            raise ConfigurationError(f"{self._url}/schema {self._describe_error(error)}; {advice}.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ConfigurationError(
                f"{self.label} {self._describe_error(error)}; start it, or check --set url."
            ) from None
        if not isinstance(schema.get("action"), dict):
            raise ConfigurationError(
                f"{self._url}/schema is not the schema of an OpenEnv server; give --set url the base address of one."
            )
        return schema

    async def fetch_description(self) -> str:
        """Fetch the description from `/metadata`. Returns `""` on an error, or if it is OpenEnv's default text."""
        import aiohttp

        with suppress(aiohttp.ClientError, OSError):  # it builds an environment to answer, which may fail
            metadata = await self._get_json("/metadata")
            if isinstance(text := metadata.get("description"), str) and text != f"{metadata.get('name')} environment":
                return text.strip()
        return ""

    async def open_socket(self) -> ClientWebSocketResponse[Any]:
        import aiohttp

        try:
            async with asyncio.timeout(self.timeout):
                socket = await self._http.ws_connect(
                    f"{self._url}/ws", headers=self._headers, proxy=self._proxy, max_msg_size=_MAX_REPLY_BYTES
                )
        except (aiohttp.ClientError, OSError) as error:
            status = error.status if isinstance(error, aiohttp.WSServerHandshakeError) else 0
            if status in (429, 503):
                raise CapacityError(f"status {status}") from None
            if status in (401, 403) or (0 < status < 500 and status != 408 and not self._has_connected):
                # Starlette also says 403 where it has no WebSocket route.
                advice = f"check --set url, and that any proxy passes WebSockets on; if it needs a key, {_KEY_ADVICE}"
                raise ConfigurationError(f"{self._url}/ws refused the WebSocket with {status}; {advice}.") from None
            raise EpisodeError(f"{self.label} {self._describe_error(error)}", kind="resources_unreachable") from None
        self._has_connected = True
        return socket

    def parse_reply(self, text: str | bytes) -> Json:
        """Parse a reply, with secrets redacted. Returns `{}` unless it is a JSON object."""
        with suppress(ValueError, RecursionError):
            reply = json.loads(
                self._redact_secrets(text if isinstance(text, str) else text.decode(), _MIN_REPLY_SECRET_LENGTH)
            )
            if isinstance(reply, dict):
                return reply
        return {}

    def format_for_error(self, value: object) -> str:
        """Format `value` for an error message: redacted, on one line, and truncated."""
        return " ".join(self._redact_secrets(str(value), _MIN_ERROR_SECRET_LENGTH).split())[:_MAX_QUOTED_LENGTH]

    def _redact_secrets(self, text: str, min_length: int) -> str:
        for secret in self._secrets:
            if len(secret) >= min_length:
                text = text.replace(secret, "[secret]")
        return text

    async def _get_json(self, path: str) -> Json:
        request = self._http.get(self._url + path, headers=self._headers, proxy=self._proxy, raise_for_status=True)
        async with asyncio.timeout(self.timeout), request as response:
            return self.parse_reply(await response.read())

    async def _reject_redirect(self, session: object, context: object, redirect: Any) -> None:
        """Reject a redirect, which would send the credential headers to another URL."""
        redirect.response.close()
        location = self.format_for_error(redirect.response.headers.get("Location", "").partition("?")[0])
        raise ConfigurationError(
            f"{redirect.url} redirects to {location}; give --set url the server's own base address."
        )

    def _describe_error(self, error: Exception) -> str:
        import aiohttp

        route = " through the proxy" if self._proxy else ""
        if isinstance(error, aiohttp.ClientResponseError):
            return f"answered {error.status}{route}"
        if isinstance(error, TimeoutError):
            return f"did not answer in time{route}"
        return f"cannot be reached{route}: {self.format_for_error(error) or type(error).__name__}"


def _get_proxy_url(url: str) -> str | None:
    """Return the proxy from the environment variables, except for loopback. aiohttp's `trust_env` would also send
    credentials from `.netrc`.
    """
    target, proxies = urlsplit(url), getproxies()
    scheme = target.scheme if target.scheme in proxies else "all"
    if scheme not in proxies or _is_loopback(target.hostname or "") or proxy_bypass(target.netloc):
        return None
    proxy = proxies[scheme].strip()
    with suppress(ValueError):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.path:
            return f"{parts.scheme}://{parts.netloc}"
    raise ConfigurationError(
        f"{scheme.upper()}_PROXY must name an HTTP proxy, such as http://proxy.example:3128; "
        "change it, or add the server to NO_PROXY."
    )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
