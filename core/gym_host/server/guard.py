"""Access control: the API key, and the `Origin` and `Host` checks that block requests from foreign web pages."""

import hmac
from collections.abc import Collection
from urllib.parse import urlsplit

from gym_host.errors import HostError
from gym_host.server.asgi import App, Headers, Receive, Scope, Send, get_bearer_token, get_first_segment, send_error
from gym_host.server.options import ServerOptions, get_api_key, is_loopback

_HOST_CACHE_SIZE = 64
_NO_KEY = HostError(401, "This route needs 'Authorization: Bearer <key>', with the host's GYM_HOST_API_KEY.")


class Guard:
    """An ASGI app in front of `app`. Paths whose first segment is among `open_routes` need no key."""

    def __init__(self, options: ServerOptions, app: App, open_routes: Collection[str]) -> None:
        public_url, api_key = urlsplit(options.public_url or ""), get_api_key(options)
        self._app = app
        self._open_routes = open_routes
        self._key = api_key.encode() if api_key else None
        self._public_origin = f"{public_url.scheme}://{public_url.netloc}".lower() if options.public_url else None
        # With DNS rebinding, a page's own name resolves to 127.0.0.1, so its Origin and Host match.
        self._checks_host = api_key is None and is_loopback(options.host)
        self._host_names = {name.lower() for name in (options.advertise_host, public_url.hostname) if name}
        self._allowed_hosts: set[bytes | None] = {None}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.check_source(dict(scope["headers"]))
        await (send_error(send, error) if error else self.require_key(self._app, scope, receive, send))

    def check_source(self, headers: Headers) -> HostError | None:
        """Return an error if `Origin` or `Host` is not allowed, whatever credential the request has."""
        host = headers.get(b"host")
        if self._checks_host and host not in self._allowed_hosts:
            if not self._is_own_name(host or b""):
                return HostError(421, "This host answers only to loopback names, --advertise-host and --public-url.")
            if len(self._allowed_hosts) < _HOST_CACHE_SIZE:
                self._allowed_hosts.add(host)
        origin = headers.get(b"origin")
        if origin is not None and not self._is_own_origin(origin.lower(), (host or b"").lower()):
            return HostError(403, "Requests from another origin's web page are refused.")
        return None

    async def require_key(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request to `app` if it has the API key, or needs none."""
        key = None if get_first_segment(scope) in self._open_routes else self._key
        is_allowed = key is None or hmac.compare_digest(get_bearer_token(dict(scope["headers"])), key)
        await (app(scope, receive, send) if is_allowed else send_error(send, _NO_KEY))

    def _is_own_name(self, host: bytes) -> bool:
        try:
            name = urlsplit(f"//{host.decode('latin-1')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or name in self._host_names

    def _is_own_origin(self, origin: bytes, host: bytes) -> bool:
        return origin in (b"http://" + host, b"https://" + host) or origin.decode("latin-1") == self._public_origin
