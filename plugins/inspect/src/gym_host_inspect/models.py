"""The models that a task's code gets from `get_model()`. They pass each call to the current `ModelHandler`."""

import functools
import re
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import inspect_ai.model
from inspect_ai.model import ChatMessage, GenerateConfig, Model, ModelAPI, ModelOutput, modelapi
from inspect_ai.tool import ToolChoice, ToolInfo

GRADER_ROLE = "grader"
_PROVIDER = "gym_host"
_DEFAULT_MODEL_NAME = "agent"
_CHARACTERS_PER_TOKEN = 4
_HOST_MANAGED_CONFIG = {
    **dict.fromkeys(("timeout", "attempt_timeout", "stream_idle_timeout", "batch", "adaptive_connections")),
    "max_connections": sys.maxsize,
}
"""A call waits for the agent, so Inspect's timeouts and its connection limit must not apply to it."""


@dataclass(frozen=True, slots=True)
class ModelCall:
    """One `generate()` call."""

    roles: tuple[str, ...]
    """The roles that may answer it, in order of precedence. Empty for the task's default model."""
    messages: list[ChatMessage]
    tools: list[ToolInfo]
    tool_choice: ToolChoice
    config: GenerateConfig


type ModelHandler = Callable[[ModelCall], Awaitable[ModelOutput]]

model_handler: ContextVar[ModelHandler] = ContextVar("inspect_model_handler")
"""Set while a hosted task loads or runs. Where it is unset, `get_model()` behaves as usual."""


def estimate_token_count(text: str) -> int:
    return len(text) // _CHARACTERS_PER_TOKEN + 1


@modelapi(name=_PROVIDER)
class _HostedAPI(ModelAPI):
    def __init__(self, model_name: str, roles: tuple[str, ...]) -> None:
        super().__init__(model_name)
        self._roles = roles

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        return await model_handler.get()(ModelCall(self._roles, list(input), tools, tool_choice, config))

    async def count_text_tokens(self, text: str) -> int:
        """Inspect's default downloads a tokenizer."""
        return estimate_token_count(text)

    def tool_result_images(self) -> bool:
        return True


class _HostedModel(Model):
    async def _generate_prepared(
        self, prepared: Any, config: GenerateConfig, cache: Any, on_stream: Any
    ) -> ModelOutput:
        """Bypass Inspect's cache, which would answer one episode with the output of another."""
        return await super()._generate_prepared(
            prepared, config.model_copy(update=_HOST_MANAGED_CONFIG), False, on_stream
        )


@functools.cache
def get_default_model() -> Model:
    """Return the model that stands for the agent. Inspect recognizes its active model by identity."""
    return _HostedModel(_HostedAPI(_DEFAULT_MODEL_NAME, ()), GenerateConfig())


def create_role_model(
    role: str, config: GenerateConfig | None = None, *, fallback_roles: tuple[str, ...] = ()
) -> Model:
    name = re.sub(r"[^a-z0-9]+", "_", role.lower()).strip("_")
    model = _HostedModel(_HostedAPI(name, (name, *fallback_roles)), config or GenerateConfig())
    model._set_role(role)
    return model


@functools.cache
def patch_get_model() -> None:
    """Replace `get_model` in every module that has imported it.

    Inspect's own gives an unassigned role the agent's model, and calls a named model's provider directly.
    """
    original = inspect_ai.model.get_model

    @functools.wraps(original)
    def get_model(model: str | Model | None = None, **options: Any) -> Model:
        if isinstance(model, Model) or model_handler.get(None) is None:
            return original(model, **options)
        if role := options.get("role"):
            return create_role_model(role, options.get("config"))
        model = model or options.get("default")
        if isinstance(model, Model):
            return model
        if model in (None, _DEFAULT_MODEL_NAME, f"{_PROVIDER}/{_DEFAULT_MODEL_NAME}"):
            return get_default_model()
        name = str(model).removeprefix(f"{_PROVIDER}/")
        return create_role_model(name, options.get("config"), fallback_roles=(GRADER_ROLE,))

    for module in list(sys.modules.values()):
        if (namespace := getattr(module, "__dict__", {})).get("get_model") is original:
            namespace["get_model"] = get_model
