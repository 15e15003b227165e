"""The body of `POST /v1/groups`, and the model and sampling parameters that it selects."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gym_host.agents.base import BaseAgent
from gym_host.episodes.sampling import Sampling, SamplingOptions, build_sampling
from gym_host.errors import HostError, parse_request

MAX_GROUP_SIZE = 1024

_VALIDATED_PARAMETERS = ("temperature", "top_p", "max_tokens", "reasoning_effort")
_AGENTS_WITHOUT_SAMPLING = ("reference", "command")
_ROUTING_PARAMETER = re.compile(
    r"(.*_)?(url|api_base|api_key|endpoint|headers|fallbacks|provider)|user_config|model_list|models", re.IGNORECASE
)
"""Fields by which a request makes a gateway, such as LiteLLM's, call another server with the gateway's key."""


class GroupRequest(BaseModel):
    """With no `task` or `task_id`, the environment's first task is played."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    environment: str | None = None
    task: dict[str, Any] | None = None
    task_id: str | None = None
    group_size: int = Field(8, ge=1, le=MAX_GROUP_SIZE, strict=True)
    model: str | None = Field(None, min_length=1, max_length=1000)
    sampling: dict[str, Any] | None = None
    checkpoint: Any = None


def resolve_sampling(request: GroupRequest, agent: BaseAgent[Any], host_sampling: Sampling) -> Sampling:
    """Return `host_sampling` with the request's overrides. Raises `HostError` for any that `agent` would ignore."""
    if request.model and not agent._uses_agent_model:
        raise HostError(422, f"The agent {agent.name!r} does not call the host's model, so leave out 'model'.")
    if not request.sampling:
        return host_sampling
    if agent.name in _AGENTS_WITHOUT_SAMPLING and not agent._uses_agent_model:
        raise HostError(422, f"The agent {agent.name!r} does not call the host's model, so leave out 'sampling'.")
    if "model" in request.sampling:
        raise HostError(422, "The request is wrong: 'model' goes beside 'sampling', not in it.")
    reject_routing_parameters(request.sampling)
    validated = {name: request.sampling[name] for name in _VALIDATED_PARAMETERS if name in request.sampling}
    options = parse_request(SamplingOptions, {**validated, "sampling": request.sampling})
    return host_sampling.override(build_sampling(options).parameters)


def reject_routing_parameters(parameters: Mapping[str, Any] | None) -> None:
    for name in filter(_ROUTING_PARAMETER.fullmatch, _iter_parameter_names(parameters)):
        raise HostError(422, f"{name!r} is not a sampling parameter; the model's server is set when the host starts.")


def _iter_parameter_names(parameters: object) -> Iterator[str]:
    if isinstance(parameters, Mapping):
        yield from parameters
        yield from _iter_parameter_names(parameters.get("extra_body"))
