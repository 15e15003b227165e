"""The check that an environment works as NeMo Gym's Resources Server."""

from collections.abc import AsyncIterator

from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.trials import CheckContext
from gym_host_testing.contracts import check_resources_server

_HINT = (
    "Let run() reach respond() on a row that has lost its responses_create_params, as a session's seed has, "
    "and let it grade once the agent has stopped."
)


async def check_session_contract(context: CheckContext) -> AsyncIterator[Finding]:
    if all(plugin.name != "nemo_gym" for plugin in context.runtime.plugins.get_implementers("gym_builtin_routes")):
        yield Finding("nemo_gym is disabled", level="skip")
        return
    for task in context.opened_tasks[:1]:
        if (idle := context.idle_trials[task.task_id]).failure is not None or idle.cleanup_errors:
            yield Finding("the first task, or one of its cleanups, fails over every protocol", level="skip")
            return
        try:
            await check_resources_server(context.url, context.loaded.name, task)
        except AssertionError as error:
            yield Finding(str(error), _HINT)
