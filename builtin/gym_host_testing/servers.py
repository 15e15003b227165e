"""A real host on a free loopback port, inside the test's own event loop."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from gym_host.plugins.loading import PluginSource
from gym_host.runtime.host import Tasks, build_setup
from gym_host.runtime.runtime import Runtime
from gym_host.server.listener import serve_runtime
from gym_host.server.options import ServerOptions


@asynccontextmanager
async def serve(
    plugins: Iterable[PluginSource],
    *,
    settings: Mapping[str, Any] | None = None,
    tasks: Tasks = None,
    **options: Any,
) -> AsyncIterator[str]:
    """Serve plugins and yield the URL. The arguments are `Host`'s; `options` are named as the flags are."""
    server = {key: options.pop(key) for key in ServerOptions.model_fields if key in options}
    async with (
        Runtime(build_setup(plugins, settings, tasks, options)) as runtime,
        serve_runtime(runtime, ServerOptions(**{"port": 0, **server})) as url,
    ):
        yield url
