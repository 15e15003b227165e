"""Outgoing HTTP: one connection pool, timeouts, and bounded retries that honour `Retry-After`."""

__lazy_modules__ = ["gym_host.http_client.proxies"]

import asyncio
import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from gym_host.concurrency.open_files import get_open_files_limit
from gym_host.concurrency.timeouts import TimeLimit
from gym_host.errors import EpisodeError
from gym_host.http_client.proxies import InvalidProxyError, get_proxy_url
from gym_host.http_client.retries import Retries, is_retryable

if TYPE_CHECKING:
    import aiohttp

_CONNECT_TIMEOUT = 10


def _validate_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an address such as http://127.0.0.1:8080")
    if parts.username is not None:
        raise ValueError("must hold no user name or password, since addresses appear in messages")
    base, separator, query = url.partition("?")
    return base.rstrip("/") + separator + query


HttpAddress = Annotated[str, AfterValidator(_validate_url)]


class UnreachableError(ConnectionError):
    """No response was received. The message names the origin."""

    def __init__(self, message: str, *, timed_out: bool = False, unsent: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out
        self.unsent = unsent
        """No connection was made, so the request cannot have caused it."""


def build_unreachable_failure(reason: str, kind: str, error: UnreachableError) -> EpisodeError:
    """Return the retryable episode failure for `error`."""
    failure = EpisodeError(reason, kind=kind)
    failure._unsent = error.unsent
    return failure


@dataclass(slots=True)
class HttpResponse:
    status: int
    headers: Mapping[str, str]
    body: bytes
    cookies: dict[str, str]

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def retry_after(self) -> float | None:
        """The delay in seconds that the server requests, or `None`."""
        with contextlib.suppress(KeyError, ValueError):
            return float(self.headers["Retry-After-Ms"]) / 1000
        with contextlib.suppress(KeyError, ValueError):
            return float(self.headers["Retry-After"])
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return (parsedate_to_datetime(self.headers["Retry-After"]) - datetime.now(UTC)).total_seconds()
        return None


class HttpPool:
    """Connections that are opened on first use. It keeps no cookies and follows no redirects."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def send(
        self,
        method: str,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        timeout: float | None = None,
        retries: int = 0,
        retry_statuses: Callable[[int], bool] | None = is_retryable,
    ) -> HttpResponse:
        """Send a request, again after a broken connection or a retryable status, but not after a timeout.

        Returns the last reply, whatever its status. Raises `UnreachableError` if there was none.
        """
        retry_policy = Retries(retries)
        while True:
            try:
                reply = await self.send_once(method, url, body, headers, timeout)
            except UnreachableError as error:
                if error.timed_out or not await retry_policy.wait():
                    raise
            else:
                if not (retry_statuses and retry_statuses(reply.status) and await retry_policy.wait(reply.retry_after)):
                    return reply

    async def send_once(
        self,
        method: str,
        url: str,
        body: bytes | None,
        headers: Mapping[str, str] | None,
        timeout: float | None,
    ) -> HttpResponse:
        """Like `send`, with no retries."""
        if self._session is None:  # the import is slow, and would block the event loop and be attributed to an episode
            await asyncio.to_thread(importlib.import_module, "aiohttp")
        import aiohttp

        session = self._session or self._open_session()
        origin, proxy = _resolve_route(url)
        data = None if body is None else aiohttp.BytesPayload(body, content_type="application/json")
        try:
            with contextlib.nullcontext() if timeout is None else TimeLimit(timeout):
                response = await session.request(
                    method, url, data=data, headers=headers, proxy=proxy, allow_redirects=False
                )
                content = await response.read()  # this releases the connection, or closes it if it fails
                if response.connection is not None:  # unless the server has switched protocols
                    response.close()
        except (aiohttp.ClientError, OSError) as error:
            if type(error) is TimeoutError and timeout is not None:
                raise UnreachableError(f"{origin} gave no answer within {timeout:g} s", timed_out=True) from None
            # Only the origin is named: a path can hold an episode's handle.
            reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise UnreachableError(f"cannot reach {origin}: {reason}", unsent=unsent) from None
        cookies = {}
        if "Set-Cookie" in response.headers:
            cookies = {name: morsel.value for name, morsel in response.cookies.items()}
        return HttpResponse(response.status, response.headers, content, cookies)

    def _open_session(self) -> aiohttp.ClientSession:
        import aiohttp

        # Past this many connections, requests queue rather than run the process out of files.
        connector = aiohttp.TCPConnector(limit=max(get_open_files_limit() // 3, 8))
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT),
        )
        return self._session


def _resolve_route(url: str) -> tuple[str, str | None]:
    return _resolve_origin_route("/".join(url.partition("?")[0].split("/", 3)[:3]))


@functools.lru_cache(maxsize=1024)
def _resolve_origin_route(origin: str) -> tuple[str, str | None]:
    """Return `origin` and its proxy. aiohttp would read the environment variables on every request."""
    try:
        return origin, get_proxy_url(origin)
    except InvalidProxyError as error:
        raise UnreachableError(f"cannot reach {origin}: {error}") from None
