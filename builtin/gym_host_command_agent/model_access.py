"""The interface between an agent that runs a program and the model proxy plugin."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from gym_host.agents.base import AgentInput, BaseAgent
from gym_host.models.items import Item


class ModelAccess(Protocol):
    """One episode's access to the host's model."""

    key: str

    def build_variables(self, inherited: Mapping[str, str], base_url: str | None = None) -> dict[str, str]:
        """Return the program's environment variables, with the proxy's URL and key replacing the model's.

        `base_url` overrides the host's URL, for a program in a sandbox.
        """

    async def serve_calls[T](self, input: AgentInput, program: Awaitable[T]) -> T | None:
        """Serve model calls until `program` ends. Return `None` if it is still running but may make no more calls."""

    async def get_context_length(self) -> int | None:
        """Return the model's context length in tokens, from `--context-length` or else from its server."""

    async def get_stop_reason(self, *, has_failed: bool, has_acted: bool, is_over: bool) -> str | None:
        """Return the turn's stop reason. Raises the error of a model call that the program did not recover from.

        `has_failed` is true for a non-zero exit status, and `is_over` if a tool call had already ended the turn.
        `has_acted` is true after a model's answer, a tool call or an exit status of 0 in this episode.
        """

    def get_conversations(self) -> list[Item]:
        """Return the recorded conversations between the program and the model."""

    def close(self) -> None:
        """Revoke `key`."""


class ProxiedAgent[StateT](BaseAgent[StateT]):
    """An agent that supports `--model-proxy`."""

    open_model_access: Callable[[], ModelAccess] | None = None
    """The proxy sets it, once the worker has a socket."""
