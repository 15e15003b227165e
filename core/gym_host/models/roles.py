"""The models that environments request by role, such as a judge, as configured by the operator."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from gym_host.errors import ConfigurationError, EpisodeError, describe_invalid, find_closest_name, suggest
from gym_host.models.chat import Input
from gym_host.models.client import ModelClient
from gym_host.models.endpoint import ResponseCheck
from gym_host.models.items import Item, add_usage
from gym_host.models.settings import ModelSettings
from gym_host.models.usage_context import get_current_usage

log = logging.getLogger(__name__)

_NAME = re.compile(r"[a-z][a-z0-9_]*")


def get_key_variable(role: str) -> str:
    return f"GYM_HOST_ROLE_{_normalize_name(role).upper()}_API_KEY"


def iter_role_fields(overrides: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield (role, field, value). A key is `ROLE.FIELD`, or a role whose value is a mapping or a `ModelSettings`."""
    for key, value in overrides.items():
        role, dot, field = key.partition(".")
        fields = {field: value} if dot else _get_explicit_fields(value) if isinstance(value, ModelSettings) else value
        if not isinstance(fields, Mapping):
            raise ConfigurationError(f"the role {role!r} names no field; write --role {role}.model=NAME.")
        yield from (
            (_normalize_name(role), _normalize_name(name), field_value)
            for name, field_value in fields.items()
            if field_value is not None
        )


class Roles:
    """The settings and shared clients of the roles. Raises `ConfigurationError` for an invalid field."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self._fields: dict[str, dict[str, Any]] = {}
        for role, field, value in iter_role_fields(overrides):
            if field not in ModelSettings.model_fields:
                hint = suggest(field, ModelSettings.model_fields)
                raise ConfigurationError(f"the role {role!r} has no field {field!r}; {hint}")
            self._fields.setdefault(role, {})[field] = value
        self.settings = {role: self._build_settings(role, {}) for role in sorted(self._fields)}
        """The operator's settings, without an environment's defaults."""
        self._clients: dict[tuple[Any, ...], ModelClient | None] = {}

    def get_chosen_settings(self) -> dict[str, ModelSettings]:
        """Return the roles for which the operator has set a field that can affect rewards."""
        fields = {"model", "url", "api"}
        return {role: settings for role, settings in self.settings.items() if self._fields[role].keys() & fields}

    def get_client(self, role: str, required: bool, default: ModelSettings | None) -> ModelClient | None:
        base = _get_explicit_fields(default) if default else {}
        if (key := (role, *base.items())) not in self._clients:
            settings = self._build_settings(name := _normalize_name(role), base)
            self._clients[key] = _RoleClient(name, settings) if settings.model_fields_set & {"model", "url"} else None
            if (
                self._clients[key] is None
                and not required
                and (closest := find_closest_name(name, self._fields.keys() - {name}))
            ):
                log.warning(
                    "The environment plays without the role %r, which is not set. Is %r misspelt?", role, closest
                )
        if (client := self._clients[key]) is None and required:
            closest = find_closest_name(role, self._fields.keys() - {role})
            raise ConfigurationError(
                f"the environment needs a model in the role {role!r}: give --role {role}.model=NAME, "
                f"and --role {role}.url=URL unless it is OpenAI's." + (f" Is {closest!r} misspelt?" if closest else "")
            )
        return client

    async def close(self) -> None:
        while self._clients:
            if (client := self._clients.popitem()[1]) is not None:
                await ModelClient.__aexit__(client)

    def _build_settings(self, role: str, base: Mapping[str, Any]) -> ModelSettings:
        if not _NAME.fullmatch(role):
            raise ConfigurationError(f"{role!r} cannot name a role; use letters, digits and '_', such as judge.")
        key = os.environ.get(get_key_variable(role))
        fields = {"api": "chat", **base, **({} if key is None else {"api_key": key}), **self._fields.get(role, {})}
        try:
            return ModelSettings(**fields)
        except ValidationError as error:
            raise ConfigurationError(f"the role {role!r} is wrong: {describe_invalid(error)}.") from None


class _RoleClient(ModelClient):
    """Records its token usage in the calling episode."""

    _role: str

    def __init__(self, role: str, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._role = role

    async def __aexit__(self, *exception: object) -> None:
        """Do nothing: the client is shared between episodes, and `Roles.close` closes it."""

    async def _send(self, input: Input, tools: Sequence[Item], parameters: Item, check: ResponseCheck | None) -> Item:
        def record_usage(response: Item) -> None:
            usage = get_current_usage()
            if usage and (total := add_usage(usage.role_usage.get(self._role), response.get("usage"))):
                usage.role_usage[self._role] = total
            if check is not None:
                check(response)

        try:
            return await super()._send(input, tools, parameters, record_usage)
        except EpisodeError as error:
            error.reason = error.reason.replace("from OPENAI_", f"from {get_key_variable(self._role)}, or else OPENAI_")
            error.reason = error.reason.replace("give --model-api ", f"give --role {self._role}.api=")
            error.args = (error.reason,)
            raise


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _get_explicit_fields(settings: ModelSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in sorted(settings.model_fields_set)}
