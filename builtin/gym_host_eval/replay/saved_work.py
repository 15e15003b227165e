"""Restores the files that a command agent left in its sandbox, since a replay does not run the command."""

import asyncio
from pathlib import Path

from gym_host.episodes.attachments import get_attachments
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.sandbox_snapshots import RestorableSandbox, format_process_list_name, format_snapshot_name
from gym_host.errors import EpisodeError
from gym_host.http_client.pool import HttpPool
from gym_host.models.items import Item
from gym_host_eval.redaction.secrets import Secrets
from gym_host_eval.replay.replayer import Replayer
from gym_host_eval.rollouts.attachments import AttachmentError, read_attachment
from gym_host_eval.rollouts.migrations import get_turn_sizes
from gym_host_eval.rollouts.reader import Rollout

_PREFIX = "the agent's command ran in the sandbox, and its work cannot be regraded"


class SavedWorkReplayer(Replayer):
    """Restores each turn's snapshot after playing that turn. `path` is the rollouts file."""

    def __init__(self, rollout: Rollout, http: HttpPool, secrets: Secrets, path: Path | None) -> None:
        super().__init__(rollout, http, secrets)
        self._path = path
        self._entries = {entry.get("name"): entry for entry in get_attachments(rollout)}

    async def _play_recorded_turn(self, conversation: Conversation, new_input: list[Item]) -> None:
        await super()._play_recorded_turn(conversation, new_input)
        try:
            snapshot = await asyncio.to_thread(self._read_snapshot)
            if not isinstance(conversation.sandbox, RestorableSandbox):
                raise AttachmentError("the environment gives the agent no sandbox that restores a snapshot")
        except AttachmentError as error:
            raise EpisodeError(f"{_PREFIX}: {error}", kind="replay_diverged", terminal=True) from None
        await conversation.sandbox.restore(snapshot)

    def _read_snapshot(self) -> bytes:
        entry = self._entries.get(format_snapshot_name(self.turn_count))
        if entry is None or self._path is None:
            raise AttachmentError(f"its files after turn {self.turn_count} were not saved")
        if entry.get("redacted"):
            raise AttachmentError(f"a secret was redacted from its files after turn {self.turn_count}")
        return read_attachment(self._path, entry)


def describe_missing_processes(rollout: Rollout, outcome: Outcome) -> str | None:
    """Return why `outcome` is no grade, if it may lack reward because the agent's processes were not running."""
    names = {entry.get("name") for entry in get_attachments(rollout)}
    turn_numbers = range(1, len(get_turn_sizes(rollout)) + 1)
    if outcome.result is None or names.isdisjoint(map(format_process_list_name, turn_numbers)):
        return None
    if (reward := outcome.result["reward"]) > 0 and reward >= rollout.get("reward", 0):
        return None
    return f"{_PREFIX}: it left processes running, which its saved files do not restore"
