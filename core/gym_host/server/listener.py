"""Serving a runtime with uvicorn."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from gym_host.errors import ConfigurationError
from gym_host.runtime.runtime import Runtime
from gym_host.server.address import WorkerAddress
from gym_host.server.asgi import App
from gym_host.server.gateway import Gateway, GatewayConfig
from gym_host.server.options import ServerOptions, get_api_key
from gym_host.server.routing import Router

_BACKLOG = 4096
_GRACEFUL_SHUTDOWN_TIMEOUT = 2
_MAX_PING_INTERVAL = 20


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The caller handles signals, since episodes must end before the socket closes."""
        yield


def bind_socket(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        serve_runtime = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigurationError(
            f"cannot listen on {host} port {port}: {reason}; choose another --host or {flag}."
        ) from None
    # Accepted connections inherit this. Without it, asyncio's own loop would delay every response by 40 ms.
    serve_runtime.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return serve_runtime


@contextlib.asynccontextmanager
async def serve_app(
    app: App, sockets: list[socket.socket], keep_alive: int = 75, message_limit: int | None = None
) -> AsyncIterator[None]:
    """Serve an ASGI app on bound sockets until the block exits. With a `message_limit`, accept WebSockets."""
    ping_interval = min(_MAX_PING_INTERVAL, keep_alive / 2)
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="httptools",
        ws="gym_host.server.websockets:LeanWebSocket" if message_limit else "none",
        ws_max_size=message_limit or 0,
        ws_per_message_deflate=False,
        ws_ping_interval=ping_interval,
        ws_ping_timeout=keep_alive - ping_interval,
        lifespan="off",
        log_config=None,
        log_level="warning",  # below that, a WebSocket's headers are logged
        access_log=False,  # paths hold episode handles
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=keep_alive,
        timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_TIMEOUT,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve(sockets))
    try:
        while not server.started and not task.done():
            await asyncio.sleep(0.001)
        yield
    finally:
        server.should_exit = True
        await task


@contextlib.asynccontextmanager
async def serve_runtime(
    runtime: Runtime, options: ServerOptions, router: Router | None = None, *, tools_only: bool = False
) -> AsyncIterator[str]:
    """Serve a started runtime, and yield the address that reaches it from this machine.

    Without a `router` it binds a socket, as the only worker. On exit, every episode ends first, so that its
    client still gets a response.
    """
    pool = runtime.pool
    get_api_key(options)
    async with contextlib.AsyncExitStack() as stack:
        if router is None:
            if options.workers > 1:
                raise ConfigurationError("workers are processes: start them with `gym-host --workers N`.")
            router = Router(
                WorkerAddress(options, stack.enter_context(bind_socket(options.host, options.port))), pool.limits
            )
        stack.callback(router.close)
        address = router.address
        pool.owner, pool.base_url, pool.metrics = router.owner, address.base_url, router.metrics
        config = GatewayConfig(runtime, router, stack)
        runtime.plugins.call_at_start("gym_builtin_configure_gateway", config=config)
        app, message_limit = None, None
        if not tools_only:
            with pool.scheduler.monitor.paused():
                app = await _create_routes(config)
            message_limit = pool.limits.max_body_bytes if runtime.plugins.get_implementers("gym_routes") else None
        gateway = Gateway(pool, router, app, config.tool_routes, config.middleware)
        runtime.plugins.call_at_start("gym_builtin_gateway_created", runtime=runtime, router=router, gateway=gateway)
        await stack.enter_async_context(serve_app(gateway, address.sockets, options.keep_alive, message_limit))
        stack.push_async_callback(runtime.end_episodes)
        yield address.url


async def _create_routes(config: GatewayConfig) -> App:
    from gym_host.server import health, metrics, plugin_routes
    from gym_host.server.app import Routes

    routes = Routes(config)
    config.runtime.plugins.call_at_start("gym_builtin_routes", routes=routes)
    health.add_routes(routes)
    metrics.add_routes(routes)
    await plugin_routes.add_routes(routes)
    return routes


@contextlib.asynccontextmanager
async def serve_runtime_tools(runtime: Runtime) -> AsyncIterator[Runtime]:
    """Start the runtime, with only its tools on a free loopback port, for agents that call them over HTTP or MCP."""
    async with runtime, serve_runtime(runtime, ServerOptions(port=0), tools_only=True):
        yield runtime
