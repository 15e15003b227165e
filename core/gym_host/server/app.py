"""The FastAPI app that serves the requests that the gateway passes on."""

__lazy_modules__ = ["gym_host.server.openapi"]

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from fastapi.websockets import WebSocketState
from pydantic import BaseModel

from gym_host.episodes.outcomes import Outcome
from gym_host.errors import HostError, build_error_body
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.serialization import encode_text
from gym_host.server.asgi import Receive, Scope, Send, coalesce_writes, send_error
from gym_host.server.gateway import GatewayConfig
from gym_host.server.json_io import build_body_schema, build_json_response, read_json_object
from gym_host.server.openapi import complete_document

Endpoint = Callable[[Request, dict[str, Any]], Awaitable[Response]]
"""Receives a request and its JSON body."""

EnvironmentDescriber = Callable[[LoadedEnvironment, Mapping[str, str]], Awaitable[dict[str, Any]]]
"""Returns extra fields for an entry of `GET /v1/environments`, given the request's query parameters."""

_CLOSE_REASON_BYTES = 123
# FastAPI would otherwise export request paths, which hold episode handles, to any collector that is configured.
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)


def create_app(title: str) -> FastAPI:
    """Create an app without routes, whose error responses are `{"detail": message}`."""
    app = FastAPI(
        title=title,
        version=version("gym-host"),
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
        telemetry=_NO_TELEMETRY,
    )

    @app.exception_handler(HostError)
    async def handle_host_error(request: Request | WebSocket, error: HostError) -> Response | None:
        if isinstance(request, WebSocket) and request.application_state != WebSocketState.CONNECTING:
            reason = encode_text(error.message)[:_CLOSE_REASON_BYTES].decode(errors="ignore")
            with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # it has closed already
                await request.close(1008 if error.status < 500 else 1011, reason)
            return None
        return build_json_response(build_error_body(error), error.status)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return build_json_response({"detail": f"The request is wrong: {problems}."}, 422)

    return app


class Routes:
    """The ASGI app to which the built-in plugins add their routes."""

    def __init__(self, gateway_config: GatewayConfig) -> None:
        self.gateway_config = gateway_config
        self.runtime = gateway_config.runtime
        self.router = gateway_config.router
        self.middleware = gateway_config.middleware
        self.app = create_app("gym-host")
        self._post_endpoints: dict[str, Endpoint] = {}
        self.references = ["gym_host.server.reference"]
        """The modules whose `OPERATIONS` describe the routes. They are imported when the description is first read."""
        self.environment_describers: list[EnvironmentDescriber] = []
        self.outcome_redactors: list[Callable[[Outcome], Outcome]] = []
        """Applied to the outcome of a `/run` request that has `redact_secrets`."""
        self.app.openapi = functools.cache(self._build_openapi)  # type: ignore[method-assign]

    def post(self, path: str, body: type[BaseModel]) -> Callable[[Endpoint], None]:
        """Add a route that takes a JSON object, which `body` documents.

        FastAPI only documents it, since its dispatch would add 5% to the CPU time of a whole episode.
        """

        def add_endpoint(endpoint: Endpoint) -> None:
            self._post_endpoints[path] = endpoint
            name, description, schema = endpoint.__name__, endpoint.__doc__, build_body_schema(body)
            self.app.post(path, name=name, description=description, openapi_extra=schema)(lambda: None)

        return add_endpoint

    def _build_openapi(self) -> dict[str, Any]:
        return complete_document(FastAPI.openapi(self.app), self.references)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (endpoint := self._post_endpoints.get(scope["path"])) is None:
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            response = await endpoint(request, await read_json_object(request, self.runtime.setup.limits))
        except HostError as error:
            return await send_error(send, error)
        return await response(scope, receive, coalesce_writes(send))
