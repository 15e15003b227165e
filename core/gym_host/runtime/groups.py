"""The types of `run_group()` and `iter_groups()`. A built-in plugin implements them."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, Self

from gym_host.distribution import GROUPS_GROUP, get_builtin_entry_points
from gym_host.episodes.large_json import JsonDocument
from gym_host.errors import ConfigurationError


class Group:
    """The rollouts of one task that the host's agent played together."""

    __slots__ = ("_sequences", "environment", "id", "rewards", "rollouts", "task_id")

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.id: str = fields["id"]
        self.environment: str = fields["environment"]
        self.task_id: str = fields["task_id"]
        self.rollouts: list[dict[str, Any]] = fields["rollouts"]
        """As in a rollouts file, in the order of their `rollout_index`."""
        self.rewards: list[float | None] = fields["rewards"]
        """Each rollout's reward, or `None` if it failed or is masked."""
        self._sequences: list[dict[str, Any]] | None = fields["sequences"]

    @property
    def sequences(self) -> list[dict[str, Any]]:
        """The training sequences of the rollouts that have a reward. Raises `ValueError` if no ids were recorded."""
        if self._sequences is None:
            raise ValueError("the group has no token ids; start the host with --token-ids, or token_ids=True.")
        return self._sequences

    def __repr__(self) -> str:
        return f"Group(environment={self.environment!r}, task_id={self.task_id!r}, rewards={self.rewards})"


class GroupIterator(Protocol):
    """What `iter_groups()` returns."""

    model: str | None
    """The model of the groups that start from now on."""

    @property
    def skipped_count(self) -> int:
        """The number of groups that `skip_uniform` has dropped."""

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Group: ...

    def state_dict(self) -> dict[str, Any]:
        """Return the position as a JSON value. It includes the tasks of the groups that have not been yielded."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the result of `state_dict()`."""

    async def aclose(self) -> None:
        """End the open episodes, and stop the iteration."""


class GroupService(AbstractAsyncContextManager[Any], Protocol):
    """Plays groups on a runtime. Entering it serves the tools to an agent that needs a socket."""

    async def run(self, body: Any) -> JsonDocument: ...


def load_implementation(name: str) -> Any:
    """Return the class of the `service` or of the `iterator`."""
    if (entry_point := get_builtin_entry_points(GROUPS_GROUP).get(name)) is None:
        raise ConfigurationError("the installed gym-host lacks the plugin for groups; install it again with pip.")
    return entry_point.load()
