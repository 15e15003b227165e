"""What the journals of `eval` and of `--state-dir` share."""

from collections.abc import Callable, Sequence
from typing import Self

from gym_host.episodes.history import Event
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host_checkpoints.events import EventCursor, take_snapshots
from gym_host_checkpoints.restorer import Restorer


class Recorder(Restorer):
    """Restores an episode from its `events`, if it has any, and then reads its new events for a `JournalFile`."""

    cursor: EventCursor

    def __init__(self, events: Sequence[Event], random_seed: int | None, *, is_fork: bool = False) -> None:
        super().__init__(events, random_seed, is_fork=is_fork)
        self._snapshot_call_count: int | None = None
        """The number of calls when snapshots were last taken."""

    def attach(self, episode: RunningEpisode) -> Self:
        self.cursor = EventCursor(episode)
        return super().attach(episode)

    async def _read_with_snapshots(self, read_events: Callable[[], list[Event]]) -> list[Event]:
        """Return the new events, and a snapshot of each toolset that they may have changed. Raises `EpisodeError`."""
        runner, toolsets = self.episode.runner, self.episode.history.stateful
        if runner is None or not toolsets:
            return read_events()
        async with runner.pause_calls():
            events, previous_count = read_events(), self._snapshot_call_count
            names = {call.name for call in runner.calls[previous_count:]}
            self._snapshot_call_count = len(runner.calls)
            changed = (entry for entry in toolsets if previous_count is None or not names.isdisjoint(entry.tool_names))
            return events + await take_snapshots(self.episode, changed)
