"""Middleware for the requests that have no episode token. Tool calls pass through none."""

import functools
from collections.abc import Awaitable, Callable, Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from gym_host.server.asgi import App, Receive, Scope, Send


class Layer(IntEnum):
    """The order of middleware, outermost first. Within one layer, the order must not matter."""

    PATH_REWRITE = auto()
    HEADER_AUTH = auto()
    """Serves the requests that have a plugin's own key in a header."""
    COOKIE_AUTH = auto()
    """Serves the requests that have a plugin's own cookie."""
    API_KEY = auto()
    """The gateway's own check. Later layers get only the requests that pass it."""
    BODY_LIMIT = auto()
    WORKER_ROUTING = auto()
    """Forwards a request to the worker that owns its episode."""
    OWNING_WORKER = auto()
    """Gets only the requests that this worker serves itself."""


class Middleware(NamedTuple):
    layer: Layer
    dispatch: Callable[[App, Scope, Receive, Send], Awaitable[None]]
    """Called with the next app and the request."""
    scope_types: tuple[str, ...] = ("http",)


def build_middleware_stack(app: App, middleware: Iterable[Middleware], scope_type: str) -> App:
    """Wrap `app` in the middleware for `scope_type`, ordered by layer."""
    for entry in sorted(middleware, key=lambda entry: entry.layer, reverse=True):
        if scope_type in entry.scope_types:
            app = functools.partial(entry.dispatch, app)
    return app
