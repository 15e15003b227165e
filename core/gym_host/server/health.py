"""Health routes, which need no API key."""

from fastapi import Response

from gym_host.server.app import Routes
from gym_host.server.json_io import build_json_response


def add_routes(routes: Routes) -> None:
    pool = routes.runtime.pool

    async def alive() -> Response:
        """The process answers."""
        return build_json_response({"status": "ok"})

    for path in ("/health", "/healthz", "/livez"):
        routes.app.get(path)(alive)

    @routes.app.get("/readyz")
    async def ready() -> Response:
        """New episodes are accepted. This fails first at shutdown."""
        if pool.scheduler.has_too_many_stuck:
            return build_json_response({"status": "too many threads are stuck"}, 503)
        return await alive() if pool.admission.accepting else build_json_response({"status": "shutting down"}, 503)
