"""Serves every environment of the host as an OpenEnv server."""

from typing import TYPE_CHECKING

from gym_host import Host, hookimpl

if TYPE_CHECKING:
    from fastapi import APIRouter


@hookimpl
async def gym_routes(host: Host) -> APIRouter:
    from gym_host_openenv.routes import create_router  # FastAPI is slow to import, and `remote` does not need it

    return await create_router(host)
