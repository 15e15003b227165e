"""The attachments from which a replay restores what an agent's program did in its sandbox."""

from typing import Protocol, runtime_checkable

PATCH_NAME = "changes.patch"


@runtime_checkable
class RestorableSandbox(Protocol):
    """The optional methods of an `AgentSandbox`. `diff()` and `snapshot()` raise if the files are too large."""

    async def begin_agent_access(self) -> None:
        """Make the current files the baseline of `diff()`."""

    async def diff(self) -> str: ...

    async def snapshot(self) -> bytes: ...

    async def restore(self, data: bytes, /) -> None: ...


def format_snapshot_name(turn_number: int) -> str:
    return f"sandbox/turn-{turn_number}.snapshot"


def format_process_list_name(turn_number: int) -> str:
    """Return the name of the attachment that lists the processes that the turn left running. A snapshot lacks them."""
    return f"sandbox/turn-{turn_number}.processes"
