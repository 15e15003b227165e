"""Simple Agent: call the model, run the tools that it asks for, and repeat until it answers."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from gym_host.agents.base import AgentInput, AgentOutput, AgentSession, BaseAgent, get_tool_runner
from gym_host.agents.model import create_agent_model
from gym_host.agents.options import AgentOptions
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.models.items import Item, function_output, get_incomplete_reason, get_runnable_calls
from gym_host.tools.specs import Ends, to_output_content


@dataclass(slots=True)
class SimpleState:
    session: AgentSession
    steps_left: int


class SimpleAgent(BaseAgent[SimpleState]):
    """Plays with any OpenAI-compatible model. It adds no message of its own."""

    name = "simple"
    _uses_agent_model = True

    def __init__(self, options: AgentOptions) -> None:
        super().__init__(options)
        if options.model is None and options.model_url is None:
            raise ConfigurationError(
                "Simple Agent has no model: give --model NAME and --model-url URL, or use --agent reference."
            )
        self._model = create_agent_model(options)

    def lifespan(self) -> AbstractAsyncContextManager[Any]:
        return self._model

    async def seed_agent_session_state(self, session: AgentSession) -> SimpleState:
        if get_tool_runner(session) is None:  # tools that are served here need no tool access
            _check_accesses(session)
        return SimpleState(session, self.options.max_steps)

    async def close_agent_session_state(self, state: SimpleState) -> Any:
        return None

    async def respond(self, state: SimpleState, input: AgentInput) -> AgentOutput:
        if not input.history:
            raise EpisodeError(
                "the task has no prompt, messages or responses_create_params.input for the model",
                kind="invalid_task",
                terminal=True,
            )
        output = input.progress
        step_limit = state.steps_left if input.max_steps is None else min(state.steps_left, input.max_steps)
        for _ in range(step_limit):
            response = await self._model.create(input.history + output.items, tools=input.tools, **input.sampling)
            state.steps_left -= 1
            output.responses.append(response)
            output.items += response["output"]
            calls, stop_reason = get_runnable_calls(response["output"])
            ended = await _run_calls(state.session, calls, output.items)
            output.stop_reason = get_incomplete_reason(response) or stop_reason
            if ended or output.stop_reason or not calls:
                return output
        output.stop_reason = "max_steps"
        return output


def _check_accesses(session: AgentSession) -> None:
    accesses = session.tool_accesses
    if session.sandbox_access is not None:
        reason = "cannot use a sandbox"
    elif names := [access.name for access in accesses if access.kind == "mcp" and access.required]:
        reason = f"does not speak MCP, which the tool access {names[0]!r} requires; give it direct HTTP"
    elif sum(access.kind == "direct_http" for access in accesses) > 1:
        reason = "takes at most one direct HTTP access"
    else:
        return
    raise EpisodeError(f"Simple Agent {reason}", kind="no_tool_access", terminal=True)


async def _run_calls(session: AgentSession, calls: list[Item], items: list[Item]) -> Ends | None:
    """Add an output for every call, so that the history stays valid. Calls after an ending one get an error."""
    ended = None
    for call in calls:
        result = await session.call(call["name"], call["arguments"])
        items.append(function_output(call["call_id"], to_output_content(result)))
        ended = ended or result.ends
    return ended
