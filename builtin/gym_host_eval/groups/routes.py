"""`POST /v1/groups`."""

import asyncio
from typing import Any

from fastapi import Request, Response

from gym_host.server.app import Routes
from gym_host.server.json_io import build_json_response, get_tools_base_url, wait_for_disconnect
from gym_host_eval.groups.requests import GroupRequest
from gym_host_eval.groups.service import GroupService

_CLIENT_CLOSED_STATUS = 499


def add_routes(routes: Routes) -> None:
    routes.references.append("gym_host_eval.groups.reference")
    service = GroupService(routes.runtime)

    @routes.post("/v1/groups", GroupRequest)
    async def run_group(request: Request, body: dict[str, Any]) -> Response:
        """Have the host's own agent play one task several times at once. A client disconnect ends the episodes."""
        group = asyncio.create_task(service.run(body, get_tools_base_url(request, routes.runtime.pool)))
        watcher = asyncio.create_task(_cancel_on_disconnect(request, group))
        try:
            await asyncio.wait([group])
        finally:
            watcher.cancel()
            group.cancel()
        return Response(status_code=_CLIENT_CLOSED_STATUS) if group.cancelled() else build_json_response(group.result())


async def _cancel_on_disconnect(request: Request, group: asyncio.Task[Any]) -> None:
    await wait_for_disconnect(request)
    group.cancel()
