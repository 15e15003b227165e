"""Calls `gym_evaluation_finished`, so that an implementation that raises or hangs affects no other."""

import asyncio
import copy
import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from gym_host.plugins.loading import Plugin, PluginSource, load_plugins
from gym_host.plugins.manager import PluginManager

log = logging.getLogger(__name__)

_HOOK = "gym_evaluation_finished"


def load_tracker(source: PluginSource) -> Plugin | None:
    """Return the plugin if it implements the hook and offers no environment. Raises `ConfigurationError`."""
    (plugin,) = load_plugins([source])
    return plugin if hasattr(plugin.namespace, _HOOK) and not PluginManager([plugin]).environments else None


async def call_finished_hook(plugins: PluginManager, summary: dict[str, Any], timeout: float) -> None:
    """Call each implementation in order with its own copy of `summary`, for at most `timeout` seconds each."""
    calls: list[tuple[Plugin, Callable[[], Any]]] = []

    def defer_call(plugin: Plugin, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        calls.append((plugin, partial(function, **copy.deepcopy(arguments))))

    try:
        plugins.call(_HOOK, defer_call, summary=copy.deepcopy(summary))
    except (Exception, SystemExit) as error:  # from a wrapper
        log.exception("%s of %s failed", _HOOK, plugins.get_failed_plugin(_HOOK, error).label)
    for plugin, call in calls:
        try:
            async with asyncio.timeout(timeout) as deadline:
                if inspect.isawaitable(result := await _run_in_daemon_thread(call)):
                    await result
        except Exception, SystemExit:
            if deadline.expired():
                log.error("%s of %s did not return within --cleanup-timeout (%g s).", _HOOK, plugin.label, timeout)
            else:
                log.exception("%s of %s failed", _HOOK, plugin.label)


def _run_in_daemon_thread(call: Callable[[], Any]) -> asyncio.Future[Any]:
    """Unlike an executor's thread, a daemon thread that never returns does not block the exit of the process."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run_call() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_call, name=_HOOK, daemon=True).start()
    return asyncio.wrap_future(future)
