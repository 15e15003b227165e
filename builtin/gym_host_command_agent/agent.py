"""The command agent: a program such as Codex plays each turn, and reaches the tools over HTTP or MCP."""

__lazy_modules__ = ["gym_host_command_agent.sandbox_socket"]

import functools
import json
import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gym_host.agents.base import AgentInput, AgentOutput, AgentSession, get_tool_runner
from gym_host.agents.options import AgentOptions
from gym_host.agents.remote_tools import IMAGES_HEADER
from gym_host.concurrency.inherited_variables import get_default_variables
from gym_host.episodes.sampling import reject_sampling_options
from gym_host.errors import ConfigurationError, EpisodeError
from gym_host.failures import get_stop_reason, set_cause
from gym_host.limits import Limits
from gym_host.models.errors import get_relayed_kind
from gym_host.models.items import Item, extract_text, message
from gym_host.models.usage_context import get_current_usage
from gym_host.serialization import encode
from gym_host.tools.records import build_call_items
from gym_host.tools.served import DirectHTTPToolAccess, ToolAccess
from gym_host_command_agent.binds import Binds
from gym_host_command_agent.model_access import ModelAccess, ProxiedAgent
from gym_host_command_agent.process import SHELL, CommandProcesses, CommandResult, get_program_name
from gym_host_command_agent.sandbox import BIND_ADVICE, SandboxedCommand
from gym_host_command_agent.sandbox_socket import SandboxSocket
from gym_host_command_agent.variables import get_limit_variables, get_named_variables

if TYPE_CHECKING:
    from gym_host.server.gateway import Gateway

log = logging.getLogger(__name__)

_CANNOT_RUN_STATUSES = (126, 127)
_MAX_ERROR_CHARACTERS = 1500
_CLASSIFIED_LINE_COUNT = 10
_KILLED_STATUS = 137


@dataclass(slots=True)
class CommandState:
    session: AgentSession
    processes: CommandProcesses | SandboxedCommand | None = None
    socket: "SandboxSocket | None" = None  # noqa: UP037  (dataclass would resolve the lazy import)
    base_url: str | None = None
    """Where programs in the sandbox reach `socket`."""
    has_acted: bool = False
    token: str | None = None
    model: ModelAccess | None = None
    trace_id: str = field(default_factory=lambda: os.urandom(16).hex())

    @property
    def credentials(self) -> list[str]:
        return list(filter(None, (self.token, self.model.key if self.model else None)))

    def redact(self, text: str) -> str:
        """Return `text` with the episode's credentials replaced by `[token]`."""
        for credential in self.credentials:
            text = text.replace(credential, "[token]")
        return text

    def get_agent_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"trace_id": self.trace_id}
        if self.session.sandbox is not None:
            fields["ran_in_sandbox"] = True
        if self.model is not None:
            fields["agent_conversations"] = json.loads(self.redact(encode(self.model.get_conversations()).decode()))
        return fields


class CommandAgent(ProxiedAgent[CommandState]):
    """Runs `--agent-command` in a shell for each turn: the input is its standard input, the answer its output."""

    name = "command"
    gateway: Gateway | None = None
    """Set once the worker has a socket."""
    limits = Limits()
    """The worker's, set with `gateway`."""

    def __init__(self, options: AgentOptions) -> None:
        super().__init__(options)
        self._command = options.agent_command or ""
        _check_command(self._command, is_on_host=not options.agent_bind)
        self._binds = Binds(options.agent_bind)
        self._named_variables = get_named_variables(options.agent_env)
        self._uses_agent_model = options.model_proxy
        if options.model_proxy:
            if options.model is None and options.model_url is None:
                raise ConfigurationError("--model-proxy has no model: give --model NAME and --model-url URL.")
            return
        reason = "without --model-proxy the command calls its model by itself, so set sampling there"
        reject_sampling_options(options, reason, but=["system_prompt"])
        if options.model or options.model_url:
            log.warning("--agent command does not use --model or --model-url, unless you give --model-proxy.")

    async def seed_agent_session_state(self, session: AgentSession) -> CommandState:
        state = CommandState(session)
        if session.sandbox is None:
            if self.options.agent_bind:
                _warn_of_no_sandbox()
            return state
        for path in self._binds.paths:
            await session.sandbox.bind(path)
        if self.gateway is not None and (self.options.model_proxy or get_tool_runner(session) is not None):
            listening_socket, state.base_url = await session.sandbox.listen()
            state.socket = SandboxSocket(self.gateway, listening_socket)
        return state

    async def close_agent_session_state(self, state: CommandState) -> None:
        if state.model is not None:
            state.model.close()
        if state.socket is not None:
            await state.socket.close()
        if state.processes is not None:
            await state.processes.close()

    async def respond(self, state: CommandState, input: AgentInput) -> AgentOutput:
        runner, output = get_tool_runner(state.session), input.progress
        state.processes = state.processes or await self._create_processes(state)
        if usage := get_current_usage():
            usage.agent_fields = state.get_agent_fields
        previous_call_count = len(runner.calls) if runner else 0
        instructions = input.sampling.get("instructions")
        system = [message("system", instructions)] if instructions and isinstance(instructions, str) else []
        new_items = system + input.items if len(input.items) == len(input.history) else input.items
        history = [_replace_images(item) for item in input.history]
        running = state.processes.run(_format_input(new_items), _format_input(system + history))
        try:
            command_result = await (running if state.model is None else state.model.serve_calls(input, running))
        except EpisodeError as aborted:  # it exceeded the output limit, or killed its process group
            if aborted.kind != "agent_error" or state.model is None or not (state.has_acted or output.responses):
                raise
            await state.processes.close()
            command_result = CommandResult(_KILLED_STATUS, "", aborted.reason)
        # Once a tool has ended the turn, the command's further calls are refused, which may make it fail.
        is_over = runner is not None and bool(runner.ended or runner.is_full)
        if runner is not None:
            await runner.drain_calls()
            output.items += (item for record in runner.calls[previous_call_count:] for item in build_call_items(record))
        has_failed = command_result is None or command_result.status != 0
        state.has_acted |= bool(output.items or output.responses) or not has_failed
        is_caused_by_agent = command_result is not None and _is_attributable_to_agent(command_result, state)
        if state.model is not None:
            output.stop_reason = await state.model.get_stop_reason(
                has_failed=has_failed, has_acted=state.has_acted, is_over=is_over
            )
        if command_result is None or (has_failed and output.stop_reason):
            return output  # its output is not an answer
        answer = message("assistant", state.redact(command_result.output).strip())
        error = _build_exit_error(command_result, state) if has_failed and not is_over else None
        if error is not None and error.kind == "agent_error" and is_caused_by_agent:
            log.warning("the agent stops: %s", error.reason)
            output.stop_reason = "command_failed"
            return output
        if error is None or get_stop_reason(error) is None:  # else its output would be graded as an answer
            output.items.append(answer)
        if error is not None:
            raise error
        return output

    async def _create_processes(self, state: CommandState) -> CommandProcesses | SandboxedCommand:
        session = state.session
        access_variables = (
            _get_access_variables(session.tool_accesses) if session.sandbox is None else _get_sandbox_variables(state)
        )
        inherited = (get_default_variables() if session.sandbox is None else {}) | self._named_variables
        if get_tool_runner(session) is not None and not access_variables:
            raise _build_access_error("the agent's command cannot reach the tools, since this host has no socket")
        state.token = access_variables.get("GYM_HOST_TOKEN")
        context_length = self.options.context_length
        if self.options.model_proxy:
            if self.open_model_access is None:
                raise _build_access_error(
                    "the agent's command cannot reach the model proxy, since this host has no socket"
                )
            state.model = self.open_model_access()
            inherited = state.model.build_variables(inherited, state.base_url)
            context_length = await state.model.get_context_length()
        limits = get_limit_variables(self.limits, self.options.model_timeout, context_length)
        variables = {**inherited, **access_variables, **limits, "GYM_HOST_TRACE_ID": state.trace_id}
        if session.sandbox is None:
            return CommandProcesses(self._command, variables)
        if state.socket is not None:
            state.socket.credentials = state.credentials
        return SandboxedCommand(session.sandbox, self._binds, self._command, variables)


def _check_command(command: str, *, is_on_host: bool) -> None:
    if not command.strip():
        raise ConfigurationError("--agent command has nothing to run: give --agent-command CMD.")
    if os.name != "posix":
        raise ConfigurationError(f"--agent command needs {SHELL}: run the host on Linux, macOS or WSL.")
    if (syntax := _run_shell("-n", "-c", command)).returncode != 0:
        raise ConfigurationError(f"fix --agent-command, which the shell cannot read: {syntax.stderr.strip()}.")
    if (
        is_on_host
        and (program := get_program_name(command))
        and _run_shell("-c", 'command -v "$0"', program).returncode != 0
    ):
        raise ConfigurationError(f"--agent-command runs {program!r}, which is not found: install it or give a path.")


@functools.cache
def _warn_of_no_sandbox() -> None:
    log.warning("--agent-bind has no effect: the agent was given no sandbox, so its command runs on the host.")


def _run_shell(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([SHELL, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")


def _get_access_variables(accesses: Sequence[ToolAccess]) -> dict[str, str]:
    """Return variables for the first tool access of each kind. Only one bearer token can be passed."""
    variables: dict[str, str] = {}
    for access in accesses:
        if isinstance(access, DirectHTTPToolAccess):
            name, url, headers, cookies = "GYM_HOST_TOOLS_URL", access.base_url, access.headers, access.cookies
        else:
            name, url, headers, cookies = "GYM_HOST_MCP_URL", access.connection.url, access.connection.headers, {}
        # `--agent remote` turns images off for agents that cannot take them. A command gets them, as on its own host.
        lowered = {key.lower(): value for key, value in headers.items() if key.lower() != IMAGES_HEADER.lower()}
        token = lowered.get("authorization", "").removeprefix("Bearer ")
        only_token = not cookies and lowered in ({}, {"authorization": f"Bearer {token}"})
        if only_token and name not in variables and variables.get("GYM_HOST_TOKEN", token) == token:
            variables |= {name: url.rstrip("/") if name == "GYM_HOST_TOOLS_URL" else url, "GYM_HOST_TOKEN": token}
        elif access.required:
            raise _build_access_error(
                f"the tool access {access.name!r} cannot be handed to the agent's command, "
                "which gets one address of each kind and one bearer token"
            )
    return variables


def _get_sandbox_variables(state: CommandState) -> dict[str, str]:
    """Return variables for the host's tools at the sandbox's URL. Other servers are unreachable from a sandbox."""
    accesses = state.session.tool_accesses
    if get_tool_runner(state.session) is None:
        for access in (access for access in accesses if access.required):
            raise _build_access_error(
                f"the tool access {access.name!r} is another server's, which a sandbox cannot reach"
            )
        return {}
    variables = _get_access_variables(accesses)
    sandbox_urls = {"GYM_HOST_TOOLS_URL": f"{state.base_url}", "GYM_HOST_MCP_URL": f"{state.base_url}/mcp"}
    return {name: sandbox_urls.get(name, value) for name, value in variables.items()}


def _is_attributable_to_agent(command_result: CommandResult, state: CommandState) -> bool:
    """Return whether the agent may have caused a non-zero exit, as by filling its disk. Such a turn is graded.

    Without the proxy the host cannot observe model calls, so only a command that cannot be run is ruled out.
    """
    if state.model is not None:
        return state.has_acted
    return state.session.sandbox is not None and (state.has_acted or command_result.status not in _CANNOT_RUN_STATUSES)


def _build_access_error(reason: str) -> EpisodeError:
    return EpisodeError(reason, kind="no_tool_access", terminal=True)


def _format_input(items: Sequence[Item]) -> str:
    """Return a single user message verbatim, and otherwise each item under a heading such as `[system]`."""
    parts = list(_iter_sections(items))
    if len(parts) == 1 and parts[0][0] == "user":
        return parts[0][1].removesuffix("\n") + "\n"
    return "\n".join(f"[{heading}]\n{text}\n" for heading, text in parts)


def _iter_sections(items: Sequence[Item]) -> Iterator[tuple[str, str]]:
    for item in items:
        match item.get("type", "message"):
            case "message":
                yield item.get("role", "user"), _get_text_or_raise(item.get("content"))
            case "function_call":
                yield f"tool call: {item['name']}", item["arguments"]
            case "function_call_output":
                yield "tool result", _get_text_or_raise(item.get("output"))


def _replace_images(item: Item) -> Item:
    """Replace the images in a tool result with `[image]`, since the command has already received them."""
    if item.get("type") != "function_call_output" or not isinstance(parts := item.get("output"), list):
        return item
    lines = (part.get("text", "[image]") for part in parts if isinstance(part, dict))
    return {**item, "output": "\n".join(map(str, lines))}


def _get_text_or_raise(content: object) -> str:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and "text" not in part:
            reason = f"the agent's command reads only text, but its input has a part of type {part.get('type')!r}"
            raise EpisodeError(reason, kind="invalid_task", terminal=True)
    return extract_text(content)


def _build_exit_error(command_result: CommandResult, state: CommandState) -> EpisodeError:
    output_tail = state.redact(command_result.errors.strip() or command_result.output.strip())[-_MAX_ERROR_CHARACTERS:]
    # The proxy observes model errors directly, so with it the command's output is not classified.
    kind = None if state.model else get_relayed_kind("\n".join(output_tail.splitlines()[-_CLASSIFIED_LINE_COUNT:]), {})
    lacks_program = (
        state.session.sandbox is not None and command_result.status in _CANNOT_RUN_STATUSES and not state.has_acted
    )
    advice = f" in its sandbox ({BIND_ADVICE})" if lacks_program else ""
    error = EpisodeError(
        f"the agent's command ended with status {command_result.status}{advice}"
        + (f": {output_tail!r}" if output_tail else ""),
        kind=kind or "agent_error",
        terminal=command_result.status in _CANNOT_RUN_STATUSES,
    )
    return set_cause(error, "unknown")  # a model may have written the output, so it cannot establish the cause
