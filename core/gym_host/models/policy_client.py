"""The client for the agent's model, which an episode may point at another checkpoint on the same server."""

import os
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from gym_host.models.chat import Input
from gym_host.models.client import ModelClient
from gym_host.models.items import Item
from gym_host.models.usage_context import get_current_usage

_AFFINITY_HEADERS = ("X-Session-ID", "X-SMG-Routing-Key")
"""vLLM's router and SGLang's gateway send all requests with one value to one replica, which has their prefix cached."""


class Policy(NamedTuple):
    """What replaces the host's `--model` and sampling parameters in an episode."""

    model: str | None
    parameters: Mapping[str, Any]


current_policy: ContextVar[Policy | None] = ContextVar("current_policy", default=None)
"""An episode inherits it from the task that starts it."""


class PolicyClient(ModelClient):
    def _build_request(self, input: Input, tools: Sequence[Item], parameters: Item) -> Item:
        request = super()._build_request(input, tools, parameters)
        if (policy := current_policy.get()) and policy.model:
            request["model"] = policy.model
        return request

    def _build_headers(self) -> Mapping[str, str]:
        if (usage := get_current_usage()) is None:
            return {}
        usage.routing_key = usage.routing_key or os.urandom(12).hex()
        return dict.fromkeys(_AFFINITY_HEADERS, usage.routing_key)
