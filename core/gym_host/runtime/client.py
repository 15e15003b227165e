"""`Client`: the interface of `Host`, for a remote host."""

import json
import os
from typing import Any, Self
from urllib.parse import urlencode

from pydantic import TypeAdapter, ValidationError

from gym_host.agents.remote_tools import build_tool_url, parse_tool_response
from gym_host.errors import ConfigurationError, HostError, describe_invalid
from gym_host.http_client.pool import HttpAddress, HttpPool, HttpResponse
from gym_host.models.items import new_id
from gym_host.runtime.connection import Connection, OpenEpisode
from gym_host.tools.names import RESERVED_NAMES, is_well_formed
from gym_host.tools.records import ToolResponse, build_error_response, build_unknown_tool_response
from gym_host.tools.served import DirectHTTPToolAccess


class Client(Connection):
    """Plays episodes over HTTP, inside an `async with` block. `api_key` defaults to `GYM_HOST_API_KEY`.

    Every change carries an `Idempotency-Key`, so a request whose connection breaks is safely sent again, up to
    `retries` times; after that it raises `ConnectionError`. `timeout` bounds one request, in seconds.
    """

    def __init__(self, url: str, *, api_key: str | None = None, retries: int = 3, timeout: float | None = 3600) -> None:
        try:
            self.url: str = TypeAdapter(HttpAddress).validate_python(url)
        except ValidationError as error:
            raise ConfigurationError(f"the host's URL {describe_invalid(error)}.") from None
        key = api_key or os.environ.get("GYM_HOST_API_KEY")
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        self._retries = retries
        self._timeout = timeout
        self._http = HttpPool()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._close_iterators()
        await self._http.close()

    async def _run_group(self, body: bytes) -> dict[str, Any]:
        return await self._request("POST", "/v1/groups", body)  # a broken connection ends the first attempt's episodes

    async def _list_environments(self) -> list[dict[str, Any]]:
        return list((await self._request("GET", "/v1/environments"))["environments"])

    async def _get_task_page(self, environment: str | None, offset: int, limit: int) -> dict[str, Any]:
        query = {"offset": offset, "limit": limit, **({"environment": environment} if environment else {})}
        return await self._request("GET", f"/v1/tasks?{urlencode(query)}")

    async def _open(self, body: bytes) -> dict[str, Any]:
        return await self._request("POST", "/v1/episodes", body, new_id("open"))

    async def _submit_turn(self, episode: OpenEpisode, body: bytes, key: str | None) -> dict[str, Any]:
        return await self._request("POST", f"/v1/episodes/{episode.id}/turns", body, key or new_id("turn"))

    async def _get_state(self, episode: OpenEpisode) -> dict[str, Any]:
        return await self._request("GET", f"/v1/episodes/{episode.id}")

    async def _fork(self, episode: OpenEpisode) -> dict[str, Any]:
        return await self._request("POST", f"/v1/episodes/{episode.id}/fork", b"", new_id("fork"))

    async def _get_checkpoint(self, episode: OpenEpisode) -> dict[str, Any]:
        return await self._request("GET", f"/v1/episodes/{episode.id}/checkpoint")

    async def _end(self, episode: OpenEpisode) -> dict[str, Any]:
        return await self._request("DELETE", f"/v1/episodes/{episode.id}")

    async def _call(self, episode: OpenEpisode, name: str, body: bytes, key: str | None, shield: bool) -> ToolResponse:
        access = next(iter(episode.tool_accesses), None)
        if not isinstance(access, DirectHTTPToolAccess):
            return build_error_response(404, "This host serves no tools for the episode.")
        if not is_well_formed(name) or name in RESERVED_NAMES:  # as a path, ".." or "mcp" is another route
            tool_names = ", ".join(tool["name"] for tool in episode.tools) or "none"
            return build_unknown_tool_response(name, f"The tools are: {tool_names}.")
        headers = {**access.headers, "Idempotency-Key": key or new_id("call")}
        return parse_tool_response(await self._send("POST", build_tool_url(access.base_url, name), body, headers))

    async def _request(
        self, method: str, path: str, body: bytes | None = None, key: str | None = None
    ) -> dict[str, Any]:
        headers = {**self._headers, "Idempotency-Key": key} if key else self._headers
        reply = await self._send(method, self.url + path, body, headers)
        try:
            payload = json.loads(reply.body)
        except ValueError:
            payload = None
        if not isinstance(payload, dict):
            raise HostError(reply.status, f"{self.url} answered {reply.status}: {reply.text[:200]}")
        if reply.status >= 300:
            raise HostError(reply.status, str(payload.get("detail", payload)))
        return payload

    async def _send(self, method: str, url: str, body: bytes | None, headers: dict[str, str]) -> HttpResponse:
        return await self._http.send(
            method, url, body, headers, timeout=self._timeout, retries=self._retries, retry_statuses=None
        )
