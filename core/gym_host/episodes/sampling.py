"""The operator's sampling parameters and system prompt, and how they combine with those of a task."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue, field_validator

from gym_host.episodes.tasks import NOT_SAMPLING, get_sampling_parameters
from gym_host.errors import ConfigurationError
from gym_host.file_arguments import read_text_argument
from gym_host.limits import Options, metavar
from gym_host.mappings import convert_mappings
from gym_host.models.items import Item, extract_text, message
from gym_host.serialization import decode

log = logging.getLogger(__name__)

_TOKEN_LIMITS = ("max_output_tokens", "max_tokens", "max_completion_tokens")
_NESTED_PARAMETERS = ("reasoning", "text")
"""Parameters whose values are objects that are merged key by key."""
_HINTS = {"model": "give --model", "instructions": "give --system-prompt"}


class SamplingOptions(Options):
    """Sampling, over what a task sets"""

    temperature: float | None = Field(None, ge=0, description="0 is the least random.")
    top_p: float | None = Field(None, ge=0, le=1, description="The probability mass to sample from.")
    max_tokens: int | None = Field(None, ge=1, description="Output tokens for each model call.")
    reasoning_effort: str | None = Field(None, min_length=1, description="Such as low, medium or high.")
    system_prompt: str | None = Field(
        None,
        description="A system prompt, which goes before the environment's own.",
        json_schema_extra=metavar("TEXT|@FILE"),
    )
    sampling: dict[str, JsonValue] | None = Field(
        None, description="""Any other parameters, as in '{"top_k": 20}'.""", json_schema_extra=metavar("JSON")
    )

    @field_validator("system_prompt", mode="before")
    @classmethod
    def _read_prompt(cls, value: Any) -> Any:
        if isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113, since Path.is_file may raise
            log.warning("The system prompt is the text %r; to read that file, write @%s.", value, value)
        return (read_text_argument(value) or None) if isinstance(value, str | Path) else value

    @field_validator("sampling", mode="before")
    @classmethod
    def _read_parameters(cls, value: Any) -> Any:
        if value is None:
            return None
        example = """write a JSON object, as in '{"top_k": 20}'"""
        try:
            parameters = decode(value.encode()) if isinstance(value, str) else value
        except ValueError as error:
            raise ValueError(f"{error}; {example}") from None
        if not isinstance(parameters, Mapping):
            raise ValueError(example)
        parameters = dict(convert_mappings(parameters))
        if isinstance(parameters.get("extra_body"), Mapping):  # the OpenAI SDK's way to send further fields
            parameters = {**parameters.pop("extra_body"), **parameters}
        for name in parameters.keys() & {*NOT_SAMPLING, *_HINTS, "messages"}:
            raise ValueError(f"{name!r} is not a sampling parameter; {_HINTS.get(name, 'leave it out')}")
        return parameters


@dataclass(frozen=True, slots=True)
class Sampling:
    """The operator's options for every episode. A parameter that is `None` removes the task's value."""

    parameters: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None

    def override(self, parameters: Mapping[str, Any]) -> Sampling:
        """Return a copy in which `parameters` replace the operator's."""
        return Sampling(_merge_parameters(self.parameters, parameters), self.system_prompt)

    def apply_parameters(
        self, task_parameters: Mapping[str, Any] | None, instructions: str | None = None
    ) -> dict[str, Any]:
        """Return `task_parameters` with the operator's overrides. `instructions` are the environment's."""
        parameters = get_sampling_parameters(task_parameters)
        if self.parameters:
            parameters = get_sampling_parameters(_merge_parameters(parameters, self.parameters))
        if (task_instructions := parameters.get("instructions")) and (self.system_prompt or instructions):
            parameters["instructions"] = _prepend_to_text([self.system_prompt, instructions], str(task_instructions))
        return parameters

    def apply_prompts(
        self, opening: list[Item], task_parameters: Mapping[str, Any] | None, instructions: str | None = None
    ) -> list[Item]:
        """Prepend the system prompt and `instructions` to `opening`, unless they go in the `instructions` parameter.

        They are merged into an existing system message, since many chat templates accept only one.
        """
        if not (instructions or (self.system_prompt and opening)) or (task_parameters or {}).get("instructions"):
            return opening
        prompts = [self.system_prompt, instructions]
        if not opening or opening[0].get("role") != "system":
            return [message("system", _prepend_to_text(prompts, "")), *opening]
        return [{**opening[0], "content": _prepend_to_content(prompts, opening[0].get("content"))}, *opening[1:]]


NO_SAMPLING = Sampling()


def build_sampling(options: SamplingOptions) -> Sampling:
    """Build a `Sampling`. A dedicated flag overrides `--sampling`, which also accepts the Chat API's names."""
    others = dict(options.sampling or {})
    if others.get("max_tokens") is not None:
        others["max_output_tokens"] = others.pop("max_tokens")
    if others.get("reasoning_effort") is not None:
        others = _merge_parameters(others, {"reasoning": {"effort": others["reasoning_effort"]}})
    from_flags = {
        "temperature": options.temperature,
        "top_p": options.top_p,
        "max_output_tokens": options.max_tokens,
        "reasoning": options.reasoning_effort and {"effort": options.reasoning_effort},
    }
    overrides = {name: value for name, value in from_flags.items() if value is not None}
    return Sampling(_merge_parameters(others, overrides), options.system_prompt)


def reject_sampling_options(options: SamplingOptions, why: str, *, but: Sequence[str] = ()) -> None:
    """Raise `ConfigurationError` if a sampling option is set, for an agent that cannot use one."""
    for name in SamplingOptions.model_fields:
        if name not in but and getattr(options, name) not in (None, {}):
            raise ConfigurationError(f"{why}; leave out --{name.replace('_', '-')}.")


def _merge_parameters(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into `base`. An override also replaces the other API's equivalent parameter."""
    merged = dict(base)
    if overrides.keys() & _TOKEN_LIMITS:
        merged = {name: value for name, value in merged.items() if name not in _TOKEN_LIMITS}
    if "reasoning_effort" in overrides and isinstance(merged.get("reasoning"), dict):
        merged["reasoning"] = {name: value for name, value in merged["reasoning"].items() if name != "effort"} or None
    match overrides:
        case {"reasoning": None | {"effort": _}}:
            merged.pop("reasoning_effort", None)
    if "response_format" in overrides and isinstance(merged.get("text"), dict):
        merged["text"] = {name: value for name, value in merged["text"].items() if name != "format"} or None
    nested_names = (
        name
        for name in _NESTED_PARAMETERS
        if isinstance(merged.get(name), dict) and isinstance(overrides.get(name), dict)
    )
    return {**merged, **overrides, **{name: {**merged[name], **overrides[name]} for name in nested_names}}


def _prepend_to_content(prompts: Sequence[str | None], content: Any) -> Any:
    """Prepend `prompts` to a message's content. Its parts are kept, since they may hold images or cache markers."""
    match content:
        case [{"text": str(text)} as first, *others]:
            return [{**first, "text": _prepend_to_text(prompts, text)}, *others]
        case [_, *_]:
            return [{"type": "input_text", "text": _prepend_to_text(prompts, "")}, *content]
    return _prepend_to_text(prompts, extract_text(content))


def _prepend_to_text(prompts: Sequence[str | None], text: str) -> str:
    """Prepend `prompts` to `text`, without repeating them if it came from a row of `gym-host tasks`."""
    for prompt in filter(None, prompts):
        text = "" if text == prompt else text.removeprefix(f"{prompt}\n\n")
    return "\n\n".join(filter(None, [*prompts, text]))
