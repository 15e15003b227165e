"""Calls to remote tools through a direct HTTP access."""

import re
from collections.abc import Mapping, Sequence
from http.cookies import SimpleCookie
from urllib.parse import quote

from gym_host.episodes.credentials import TOKEN_PREFIX
from gym_host.errors import EpisodeError
from gym_host.http_client.pool import HttpPool, HttpResponse, UnreachableError
from gym_host.models.items import new_id
from gym_host.serialization import decode_lenient, encode
from gym_host.tools.images import Image, from_part
from gym_host.tools.names import RESERVED_NAMES, is_well_formed
from gym_host.tools.records import Arguments, ImageResponse, ToolResponse, build_unknown_tool_response, encode_arguments
from gym_host.tools.served import DirectHTTPToolAccess, ToolAccess
from gym_host.tools.specs import Ends, ToolResult

IMAGES_HEADER = "X-Tool-Images"
"""Whether the caller of a tool accepts images: `true` or `false`."""

_ENDS: Mapping[str, Ends] = {"turn": "turn", "episode": "episode"}
_MAX_RETRIES = 3
_BARE_VALUE = re.compile(r"[!#-+\--:<-\[\]-~]*")  # the cookie-octets of RFC 6265


def build_tool_url(base_url: str, name: str) -> str:
    return f"{base_url.rstrip('/')}/{quote(name, safe='', errors='replace')}"


def find_direct_access(accesses: Sequence[ToolAccess]) -> DirectHTTPToolAccess | None:
    return next((access for access in accesses if isinstance(access, DirectHTTPToolAccess)), None)


def build_cookie_header(cookies: Mapping[str, str]) -> dict[str, str]:
    """Return the `Cookie` header, if there are cookies. A value is quoted only if necessary."""
    pairs = (
        f"{key}={value if _BARE_VALUE.fullmatch(value) else SimpleCookie().value_encode(value)[1]}"
        for key, value in cookies.items()
    )
    return {"Cookie": "; ".join(pairs)} if cookies else {}


def parse_tool_response(reply: HttpResponse) -> ToolResponse:
    """Parse the HTTP response of a tool route."""
    is_text = not reply.headers.get("Content-Type", "").startswith("application/json")
    is_error = reply.status != 200 or reply.headers.get("X-Tool-Error") == "true"
    ends = _ENDS.get(reply.headers.get("X-Tool-Ends", ""))
    if not is_text:
        try:
            value = decode_lenient(reply.body)
            if (form := reply.headers.get("X-Tool-Output")) in ("image", "parts") and _has_images(value):
                return ImageResponse(
                    reply.status, encode(value), False, is_error, ends, form == "parts" or len(value) > 1
                )
        except ValueError:
            is_text = True
    return ToolResponse(reply.status, reply.body, is_text, is_error, ends)


def _has_images(value: object) -> bool:
    """Raises `ValueError` if a part cannot be read."""
    parts = [from_part(part) for part in value] if isinstance(value, list) else []
    return any(isinstance(piece, Image) for piece in parts)


class RemoteTools:
    """Calls tools through the direct HTTP access in `accesses`, and stores the cookies that responses set."""

    def __init__(self, http: HttpPool, accesses: Sequence[ToolAccess]) -> None:
        self._http = http
        self._access = find_direct_access(accesses)

    async def call(self, name: str, arguments: Arguments) -> ToolResult:
        access = self._access
        if access is None:
            raise EpisodeError(
                f"the agent called the tool {name[:100]!r}, but its session has no direct HTTP access",
                kind="no_tool_access",
                terminal=True,
            )
        if not is_well_formed(name) or name in RESERVED_NAMES:  # the model must not reach the server's routes
            return build_unknown_tool_response(name).result()
        headers = {**access.headers, **build_cookie_header(access.cookies), "Idempotency-Key": new_id("call")}
        headers[IMAGES_HEADER] = "true"
        # Only gym-host is known to honour the key. Another server's error response goes to the model.
        is_gym_host = any(value.startswith(f"Bearer {TOKEN_PREFIX}") for value in access.headers.values())
        url, body, retries = (
            build_tool_url(access.base_url, name),
            encode_arguments(arguments),
            _MAX_RETRIES * is_gym_host,
        )
        try:
            reply = await self._http.send("POST", url, body, headers, retries=retries, retry_statuses=_is_outage)
            if is_gym_host and _is_undelivered(reply):
                raise UnreachableError(f"the answer was {reply.status}")
        except UnreachableError as error:
            raise EpisodeError(f"the call to the tool {name} failed: {error}", kind="tool_unreachable") from None
        access.cookies.update(reply.cookies)
        answer = parse_tool_response(reply)
        answer.is_text = answer.is_text or answer.body.startswith(b'"')  # the model gets the body with its quotes
        return answer.result()


def _is_outage(status: int) -> bool:
    return status in (502, 503)


def _is_undelivered(reply: HttpResponse) -> bool:
    """Return whether the episode has ended or a proxy responded. The model caused neither."""
    return reply.status in (401, 403, 410, 421) or (reply.status >= 500 and "X-Tool-Error" not in reply.headers)
