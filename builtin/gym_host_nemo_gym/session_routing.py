"""A session's cookie, and its worker: the one that the cookie names, or else the one that its id hashes to."""

import contextlib
import json
from dataclasses import dataclass

from fastapi import Request, Response

from gym_host.episodes.credentials import Credentials
from gym_host.server.asgi import App, Receive, ReplayableBody, Scope, Send, read_body
from gym_host.server.routing import Router


@dataclass(frozen=True)
class SessionRouting:
    router: Router
    credentials: Credentials
    """These issue the cookie's value, with `Router.owner` as its owner."""
    cookie_name: str
    id_field: str
    paths_with_id: tuple[str, ...]
    """The seed path and the close path, whose body names the session in `id_field`."""

    def get_cookie(self, request: Request) -> str:
        """Return the cookie's value, unverified. It is empty if there is none, or if it has been cleared."""
        return request.cookies.get(self.cookie_name, "")

    def get_signed_cookie(self, scope: Scope) -> str | None:
        """Return the cookie's value if its signature is valid."""
        value = self.get_cookie(Request(scope)) if any(name == b"cookie" for name, _ in scope["headers"]) else None
        return value if value and self.credentials.read(value) else None

    def set_cookie(self, response: Response, value: str) -> Response:
        """Set the cookie, or with no value, clear it."""
        header = f"{self.cookie_name}={value}; Path=/; HttpOnly; SameSite=Strict{'' if value else '; Max-Age=0'}"
        response.raw_headers.append((b"set-cookie", header.encode()))
        return response

    async def dispatch(self, local_app: App, scope: Scope, receive: Receive, send: Send) -> None:
        """Forward a request to its session's worker. `local_app` handles this worker's, and those with no session."""
        router, destination = self.router, None
        if cookie := self.get_signed_cookie(scope):
            destination = router.get_owner(self.credentials, cookie)
        elif router.address.ports and scope["method"] == "POST" and scope["path"] in self.paths_with_id:
            body = ReplayableBody(receive)
            read = await read_body(dict(scope["headers"]), body.create_receive(), router.limits.max_body_bytes)
            session_id, receive = self._parse_session_id(read), body.create_receive()
            destination = (
                router.select_by_hash(session_id, opens=scope["path"] == self.paths_with_id[0])
                if session_id
                else router.select_round_robin(scope)
            )
        await router.dispatch(destination, local_app, scope, receive, send)

    def _parse_session_id(self, body: bytes | None) -> bytes | None:
        """Return `None` for an invalid body, which the route then rejects."""
        with contextlib.suppress(ValueError, RecursionError):
            if body and isinstance(fields := json.loads(body), dict) and fields.get(self.id_field) is not None:
                return str(fields[self.id_field]).encode(errors="replace")
        return None
