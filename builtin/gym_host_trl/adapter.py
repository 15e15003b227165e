"""The base of both TRL adapters. It owns a `Host` or a `Client`, on an event loop in another thread."""

import atexit
import math
from collections.abc import Iterable
from contextlib import ExitStack
from numbers import Real
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from gym_host.errors import ConfigurationError
from gym_host.plugins.loading import PluginSource
from gym_host.runtime.client import Client
from gym_host.runtime.host import Host
from gym_host_trl.source import EpisodeSource


def create_connection(
    caller: str, plugins: Iterable[PluginSource] | None, url: str | None, options: dict[str, Any]
) -> Host | Client:
    if url is None and plugins is not None:
        return Host(plugins, **options)
    if url is not None and plugins is None:
        return Client(url, **options)
    raise ConfigurationError(f"give {caller} either plugins or url=.")


class Adapter:
    """It closes at the end of a `with` block, or else at interpreter exit."""

    def __init__(
        self, connection: Host | Client, environment: str | None, *, failure_reward: float | None = None
    ) -> None:
        if failure_reward is not None and not (isinstance(failure_reward, Real) and math.isfinite(failure_reward)):
            raise ConfigurationError(f"failure_reward= must be a finite number or None, not {failure_reward!r}.")
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(connection))
            self._source = EpisodeSource(portal, connection, environment, failure_reward)
            stack.callback(portal.call, self._source.abandon_all)
            self._prepare()
            self._stack = stack.pop_all()
        atexit.register(self.close)

    def _prepare(self) -> None:
        """Finish initialization. If it raises, the connection is closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the episodes that are open, and run their cleanups."""
        atexit.unregister(self.close)
        self._stack.close()
