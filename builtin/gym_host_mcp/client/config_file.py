"""Reading the `mcpServers` file, in the dialects of the common MCP clients."""

import json
import os
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator

from gym_host.errors import ConfigurationError, describe_invalid, find_closest_name
from gym_host.paths import expand_path
from gym_host_eval.redaction.secrets import register_secrets
from gym_host_mcp.client.parameters import EPISODE_DIR, ServerParameters, to_text_mapping

_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[}}\]])")
_REFERENCE = re.compile(r"\$\{(?:env:)?(?P<name>[^{}]+?)(?::-(?P<default>[^{}]*))?\}")
_BARE_REFERENCE = re.compile(r"\$([A-Z_][A-Z0-9_]*)")
_TRANSPORTS = ("stdio", "http", "streamablehttp", "sse")


class _RawEntry(BaseModel):
    """Other keys, such as `autoApprove` and `timeout`, belong to the clients and are ignored."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    command: str | list[str] = ""
    args: list[str] = []
    env: dict[str, Any] = {}
    cwd: str = ""
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, Any] = {}
    transport: str = Field("", validation_alias=AliasChoices("type", "transport", "transportType"))
    shared: bool = False
    disabled: bool = False
    enabled: bool = True
    include: list[str] | None = Field(None, validation_alias="includeTools")
    exclude: list[str] = Field([], validation_alias=AliasChoices("excludeTools", "disabledTools"))

    @field_validator("transport")
    @classmethod
    def _normalize_transport(cls, transport: str) -> str:
        if (normalized := re.sub("[-_]", "", transport.lower())) not in _TRANSPORTS:
            raise ValueError(f"{transport!r} is not one of stdio, http and sse")
        return normalized


@dataclass(frozen=True)
class ServerEntry:
    name: str
    parameters: ServerParameters
    is_shared: bool
    definition: dict[str, Any]
    """The values that affect the tools, with their variables unexpanded."""

    def select_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        include, exclude = self.definition["include"], self.definition["exclude"]
        return [tool for tool in tools if (include is None or tool["name"] in include) and tool["name"] not in exclude]


def read_server_entries(file: str) -> list[ServerEntry]:
    """Return the enabled servers. Raises `ConfigurationError`, which quotes no value."""
    path = expand_path(file)
    match _parse_document(path):
        case {"mcpServers": dict(servers)} | {"servers": dict(servers)} | {"mcp": {"servers": dict(servers)}}:
            pass
        case _:
            example = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'
            raise ConfigurationError(f"{path} has no mcpServers object; write {example}.")
    try:
        entries = [entry for name, value in servers.items() if (entry := _read_entry(name, value, path))]
    except ConfigurationError as error:
        raise ConfigurationError(f"in {path}, {error}") from None
    if not entries:
        raise ConfigurationError(f"{path} has no enabled MCP server.")
    return entries


def _parse_document(path: Path) -> Any:
    """VS Code allows comments and trailing commas. They become spaces, so that an error keeps its position."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for pattern in (_COMMENT, _TRAILING_COMMA):
            text = pattern.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
        return json.loads(text, object_pairs_hook=_build_object)
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{path} is not valid UTF-8 JSON: {error}.") from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A null member counts as absent."""
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"the key {key!r} occurs twice in one object")
    return {key: value for key, value in pairs if value is not None}


def _read_entry(name: str, value: Any, path: Path) -> ServerEntry | None:
    label = f"MCP server {name!r}"
    if not isinstance(value, dict) or not name.strip():
        raise ConfigurationError(f"{label} must have a name, and be an object with a command or a url.")
    if value.get("disabled") is True or value.get("enabled") is False:
        return None
    try:
        raw = _RawEntry.model_validate(value)
    except ValidationError as error:
        raise ConfigurationError(f"{label} is wrong: {describe_invalid(error)}.") from None
    if raw.disabled or not raw.enabled:
        return None
    for key in raw.model_extra or ():
        if key == "envFile":
            raise ConfigurationError(f"{label} has envFile; export its variables, and name them in env as ${{NAME}}.")
        known_keys = {"command", "args", "env", "cwd", "url", "headers", "shared"} - value.keys()
        if closest := find_closest_name(key, known_keys, cutoff=0.8):
            raise ConfigurationError(f"{label} has the unknown key {key!r}; did you mean {closest!r}?")

    def expand(text: str) -> str:
        return _REFERENCE.sub(lambda match: _resolve_reference(match, label, path), text)

    def expand_values(values: dict[str, str]) -> dict[str, str]:
        return {key: expand(_add_braces(text)) for key, text in values.items()}

    words = _split_command(raw)
    env, headers = (to_text_mapping(getattr(raw, key), f"{key} of {label}") for key in ("env", "headers"))
    parameters = ServerParameters(
        tuple(os.path.expanduser(expand(word)) for word in words),  # noqa: PTH111  (an argument may be no path)
        {} if raw.url else expand_values(env),
        str(expand_path(expand(raw.cwd))) if raw.cwd else None,
        expand(raw.url) or None,
        expand_values(headers),
        uses_sse=raw.transport == "sse" or (not raw.transport and raw.url.partition("?")[0].endswith("/sse")),
        name=name,
    )
    if raw.shared and parameters.uses_episode_directory:
        raise ConfigurationError(f'{label} is shared among episodes, so it cannot use {EPISODE_DIR}; remove "shared".')
    definition = raw.model_dump(include={"cwd", "url", "shared", "include", "exclude"})
    return ServerEntry(
        name, parameters, raw.shared, definition | {"command": " ".join(words), "env": env, "headers": headers}
    )


def _split_command(raw: _RawEntry) -> list[str]:
    """Cursor accepts a whole command line as `command`."""
    if isinstance(raw.command, list):
        return [*raw.command, *raw.args]
    if raw.command and (raw.args or expand_path(raw.command).exists()):
        return [raw.command, *raw.args]
    try:
        return shlex.split(raw.command)
    except ValueError:
        return [raw.command]


def _add_braces(text: str) -> str:
    """Gemini CLI writes `$NAME`. If no such variable is set, the text may be a literal."""
    match = _BARE_REFERENCE.fullmatch(text)
    return f"${{{match[1]}}}" if match and match[1] in os.environ else text


def _resolve_reference(match: re.Match[str], label: str, path: Path) -> str:
    name, directory = match["name"], path.absolute().parent
    workspace = directory.parent if directory.name in (".vscode", ".cursor") else directory
    predefined = {
        "EPISODE_DIR": EPISODE_DIR,
        "workspaceFolder": str(workspace),
        "userHome": str(expand_path("~")),
        "pathSeparator": os.sep,
        "/": os.sep,
    }
    if name in predefined:
        return predefined[name]
    if value := os.environ.get(name):
        register_secrets(SecretStr(value), is_permanent=True)
        return value
    if match["default"] is not None or name in os.environ:
        return match["default"] or ""
    advice = "replace it with a variable, as ${NAME}" if ":" in name else "export it"
    raise ConfigurationError(f"{label} uses ${{{name}}}, which is not set; {advice}.")
