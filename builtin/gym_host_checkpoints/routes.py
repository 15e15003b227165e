"""`POST /v1/episodes/{id}/fork` and `GET /v1/episodes/{id}/checkpoint`."""

from fastapi import Request, Response

from gym_host.server.app import Routes
from gym_host.server.json_io import build_json_response, get_tools_base_url


def add_routes(routes: Routes) -> None:
    runtime = routes.runtime
    routes.references.append("gym_host_checkpoints.reference")

    @routes.app.post("/v1/episodes/{id}/fork", status_code=201)
    async def fork_episode(id: str, request: Request) -> Response:
        """Open an independent episode at the same state, with its own id and token."""
        key, base_url = request.headers.get("idempotency-key") or None, get_tools_base_url(request, runtime.pool)
        return build_json_response(await runtime.service.fork(id, key, base_url), 201)

    @routes.app.get("/v1/episodes/{id}/checkpoint")
    async def get_checkpoint(id: str) -> Response:
        """Save the episode's state. Send it as `checkpoint` to open an episode from there, on any replica."""
        return build_json_response(await runtime.service.get_checkpoints().save(id))
