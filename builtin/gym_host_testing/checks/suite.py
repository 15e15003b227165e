"""Every check, in order, on every environment of the enabled plugins."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from gym_host.concurrency.sync_bridge import run_sync
from gym_host.errors import ConfigurationError
from gym_host.limits import Limits
from gym_host.plugins.loading import PluginSource
from gym_host.runtime.host import Tasks, build_setup
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.server.listener import serve_runtime
from gym_host.server.options import ServerOptions
from gym_host_testing.checks import blocking, cancellation, definitions, isolation, odd_answers, rewards, sessions
from gym_host_testing.checks.report import CheckResult, Finding
from gym_host_testing.checks.restoring import check_restoring
from gym_host_testing.checks.toolset_state import check_toolset_state
from gym_host_testing.checks.trials import CheckContext

DEFAULT_LIMIT = 10

_CHECK_LIMITS = {"episode_timeout": 120, "tool_timeout": 60, "cleanup_timeout": 10}
# The idle check runs before any solution, so that state leaked between episodes cannot affect its reward.
_CHECKS: dict[str, Callable[[CheckContext], AsyncIterator[Finding]]] = {
    "tasks load, with unique ids": definitions.check_tasks,
    "tool names and schemas are valid": definitions.check_tools,
    "toolsets keep no state between episodes": check_toolset_state,
    "doing nothing earns nothing": rewards.check_idle_reward,
    "junk earns nothing": rewards.check_junk_reward,
    "the reference solution earns its reward": rewards.check_reference_reward,
    "episodes share no state": isolation.check_isolation,
    "a replay earns the same reward": rewards.check_replay,
    "a fork restores its parent's state": check_restoring,
    "odd answers are graded": odd_answers.check_malformed_answers,
    "a cancelled episode is cleaned up": cancellation.check_cancellation_cleanup,
    "the session contract holds": sessions.check_session_contract,
    "no tool blocks the event loop": blocking.check_event_loop_blocking,
}
_STATE_CHECKS = (check_toolset_state, isolation.check_isolation, rewards.check_replay)
_CHECKS_WITHOUT_EPISODES = (definitions.check_tasks, definitions.check_tools)


async def run_checks(setup: Setup, limit: int) -> AsyncIterator[CheckResult]:
    """Yield each check's result. Raises `ConfigurationError` for an operator error, such as an unknown setting."""
    limits = Limits(**{**_CHECK_LIMITS, **setup.limits.model_dump(exclude_unset=True)})
    async with AsyncExitStack() as stack:
        try:
            runtime = await stack.enter_async_context(Runtime(replace(setup, limits=limits)))
        except ConfigurationError as error:
            if error.__cause__ is None:  # an error that a plugin raised has a cause
                raise
            yield CheckResult("start", "the plugins and their tasks load", [Finding(str(error))])
            return
        url = await stack.enter_async_context(
            serve_runtime(runtime, ServerOptions.model_validate({"port": 0, "first_turn_only": True}))
        )
        for loaded in runtime.catalog:
            context = CheckContext(runtime, loaded, url, limit)
            for title, check in _CHECKS.items():
                if not _is_applicable(check, runtime):
                    continue
                if context.opened_tasks or check in _CHECKS_WITHOUT_EPISODES:
                    result = CheckResult(loaded.name, title, [finding async for finding in check(context)])
                    context.has_unrepeatable_state |= check in _STATE_CHECKS and result.status in ("FAIL", "warn")
                    yield result
                else:
                    yield CheckResult(loaded.name, title, [Finding("no task opens", level="skip")])


def _is_applicable(check: object, runtime: Runtime) -> bool:
    if not runtime.has_only_toolsets:
        return check is not check_toolset_state
    # These test a plugin's own code, in many episodes. A generated toolset has none, and starts a server for each.
    is_generated = [plugin.definition is not None for plugin in runtime.toolset_options]
    tests_code = check in (odd_answers.check_malformed_answers, blocking.check_event_loop_blocking)
    return not (tests_code and is_generated and all(is_generated))


def check_plugin(
    plugins: Iterable[PluginSource],
    *,
    settings: Mapping[str, Any] | None = None,
    tasks: Tasks = None,
    limit: int = DEFAULT_LIMIT,
    **limits: Any,
) -> str:
    """`gym-host check` as one call. Returns the report, or raises `AssertionError` with it if a check fails.

    The arguments are `Host`'s; `limit` is how many tasks are played. It runs in an event loop of its own.
    """
    __tracebackhide__ = True
    if limit < 1:
        raise ConfigurationError("limit must be 1 or more.")

    async def collect_results() -> list[CheckResult]:
        return [result async for result in run_checks(build_setup(plugins, settings, tasks, limits), limit)]

    results = run_sync(collect_results())
    report = "\n".join(line for result in results for line in result.format_lines())
    if any(result.status == "FAIL" for result in results):
        raise AssertionError(f"gym-host check fails:\n{report}")
    return report
