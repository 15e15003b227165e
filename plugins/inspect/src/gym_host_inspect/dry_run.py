"""Plays one sample with placeholder models, to find what a task needs before the first episode."""

import asyncio
import logging
from dataclasses import dataclass, field

from inspect_ai.model import ModelOutput

from gym_host import ConfigurationError
from gym_host_inspect.errors import UnsupportedTaskError, describe_error
from gym_host_inspect.grading import grade_sample
from gym_host_inspect.loading import LoadedTask
from gym_host_inspect.messages import Item, to_function_tool, to_items
from gym_host_inspect.models import ModelCall
from gym_host_inspect.session import SampleSession

log = logging.getLogger(__name__)

_MAX_AGENT_CALLS = 3
_MAX_ROLE_CALLS = 50
_TIMEOUT_SECONDS = 600
_PLACEHOLDER_REPLY = "I do not know."


@dataclass(slots=True)
class Requirements:
    roles: list[tuple[str, ...]] = field(default_factory=list)
    """The `ModelCall.roles` of each call of a grader or a simulated user."""
    later_tools: dict[str, Item] = field(default_factory=dict)
    """The tools, by name, that the solver offered only after its first call."""


async def find_requirements(loaded: LoadedTask) -> Requirements:
    """Play the first sample. Raises `ConfigurationError` or `UnsupportedTaskError` if the task cannot be played."""
    requirements = Requirements()

    async def answer_role(call: ModelCall, is_solving: bool) -> ModelOutput:
        requirements.roles.append(call.roles)
        if len(requirements.roles) > _MAX_ROLE_CALLS:
            raise RuntimeError(f"the sample called its roles more than {_MAX_ROLE_CALLS} times")
        return ModelOutput.from_content("", _PLACEHOLDER_REPLY)

    session = SampleSession(loaded, next(iter(loaded.samples.values())), answer_role)
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            calls = await _answer_agent_calls(session)
            requirements.later_tools = {
                tool.name: to_function_tool(tool) for call in calls for tool in call.tools if tool not in calls[0].tools
            }
            sample = await session.wait_for_result()
        if not calls:
            raise UnsupportedTaskError("never calls its model, and the agent does not stand in for a role")
        if not requirements.roles:  # otherwise the placeholders may have decided the scores
            grade_sample(loaded, sample)
    except ConfigurationError, UnsupportedTaskError:
        raise
    except Exception as error:  # a placeholder may have caused it
        log.debug("The dry run of %s failed: %s", loaded.settings.task, describe_error(error))
    finally:
        await session.close()
    return requirements


async def _answer_agent_calls(session: SampleSession) -> list[ModelCall]:
    calls: list[ModelCall] = []
    while call := await session.wait_for_call():
        to_items(session.new_messages)  # raises for content that an episode cannot hold
        calls.append(call)
        if len(calls) > _MAX_AGENT_CALLS:
            session.stop_solver()
            break
        session.reply(ModelOutput.from_content("", _PLACEHOLDER_REPLY))
    return calls
