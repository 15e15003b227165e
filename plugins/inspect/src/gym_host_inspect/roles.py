"""Answers the calls of graders and simulated users with the episode's role models."""

from typing import Any

from inspect_ai.model import ModelOutput
from inspect_ai.tool import ToolFunction

from gym_host import EpisodeError, EpisodeRequest, ModelClient
from gym_host_inspect.messages import to_function_tool, to_items, to_model_output, to_sampling, to_tool_call
from gym_host_inspect.models import ModelCall


def get_role_client(request: EpisodeRequest[Any], roles: tuple[str, ...]) -> ModelClient:
    """Return the client of the first of `roles` that is set. If none is, the host's error names the last."""
    optional_clients = (request.model(role, required=False) for role in roles[:-1])
    return next(filter(None, optional_clients), None) or request.model(roles[-1])


async def call_role(request: EpisodeRequest[Any], call: ModelCall, is_solving: bool) -> ModelOutput:
    client = get_role_client(request, call.roles)
    items, parameters = to_items(call.messages), to_sampling(call.config)
    if is_solving and not call.tools:
        text = await client.simulate(items, **parameters)
        return to_model_output([{"type": "message", "role": "assistant", "content": text}], [])
    if isinstance(call.tool_choice, ToolFunction):
        parameters["tool_choice"] = {"type": "function", "name": call.tool_choice.name}
    elif call.tool_choice != "auto":
        parameters["tool_choice"] = "required" if call.tool_choice == "any" else "none"
    response = await client.create(items, tools=[to_function_tool(tool) for tool in call.tools], **parameters)
    incomplete_reason = (response.get("incomplete_details") or {}).get("reason")
    tool_calls = [to_tool_call(item) for item in response["output"] if item.get("type") == "function_call"]
    output = to_model_output(response["output"], tool_calls, incomplete_reason)
    # Many scorers give 0 for a reply without a verdict. A task that sets max_tokens expects truncation.
    if incomplete_reason and not (incomplete_reason == "max_output_tokens" and call.config.max_tokens):
        raise EpisodeError(
            f"the role {call.roles[0]!r} did not finish its reply: {incomplete_reason}", kind="model_error"
        )
    if not (tool_calls or output.completion.strip()):
        raise EpisodeError(f"the role {call.roles[0]!r} gave an empty reply", kind="model_error")
    return output
