"""The player of a Resources session. `/verify` carries one agent turn, so a task that needs more is rejected."""

import logging

from gym_host.episodes.caller import CallerPlayer
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.errors import EpisodeError
from gym_host.failures import classify_error, set_cause
from gym_host.models.items import Item, get_incomplete_reason
from gym_host.server.address import WorkerAddress
from gym_host_nemo_gym.sessions import SessionFailedError

log = logging.getLogger(__name__)

_FAILURE_KIND = "needs_more_turns"


class TurnLimit:
    """Applies the one-turn limit. An environment that exceeds it in any worker is rejected by all of them."""

    def __init__(self, address: WorkerAddress) -> None:
        self._address = address
        self._first_turn_only = address.options.first_turn_only
        self._warned: set[str] = set()

    def check_environment(self, environment: str) -> None:
        """Raise `SessionFailedError` if `environment` has requested a second turn in an earlier session."""
        if _format_flag(environment) in self._address.flags:
            error = _build_error(f"{environment} requested a second turn in an earlier session")
            raise SessionFailedError("episode", classify_error(error, "seed"))

    def check_turn_count(self, episode: RunningEpisode, turn_count: int) -> None:
        """Raise `EpisodeError` for a task with several declared turns. The environment's other tasks still work."""
        if turn_count > 1 and not self._first_turn_only:
            raise _build_error(
                f"task {episode.task.task_id!r:.100} of {episode.environment.name} has {turn_count} turns"
            )

    async def handle_second_turn(self, environment: str) -> None:
        """Raise `EpisodeError`, or under `--first-turn-only` log one warning for `environment`."""
        if not self._first_turn_only:
            await self._address.set_flag(_format_flag(environment))
            raise _build_error(f"{environment} requested a second turn")
        if environment not in self._warned:
            self._warned.add(environment)
            log.warning(
                "%s requested another turn, but a Resources session has only one. /verify grades it only under "
                "--first-turn-only, with stop_reason 'stopped'. Use /run or /v1/episodes for every turn.",
                environment,
            )


class SingleTurnPlayer(CallerPlayer):
    """The agent's whole part arrives with `/verify`, after its calls have run."""

    __slots__ = ("_has_played", "_turn_limit")

    def __init__(self, episode: RunningEpisode, turn_limit: TurnLimit) -> None:
        super().__init__(episode)
        self._turn_limit = turn_limit
        self._has_played = False

    async def play(self, conversation: Conversation, new_input: list[Item]) -> None:
        if self._has_played:
            await self._turn_limit.handle_second_turn(self._episode.environment.name)
            conversation.stop("stopped")
            return
        self._turn_limit.check_turn_count(self._episode, conversation.expected_turn_count)
        self._has_played = True
        self.input = new_input
        output, _ = await self._wait_for_caller()
        conversation.items += output

    def submit_response(self, input_items: list[Item], output: list[Item], response: Item) -> None:
        conversation = self._episode.conversation
        assert conversation is not None
        if not conversation.items:  # a typed seed comes without its prompt
            self.input += input_items
            conversation.items += input_items
        conversation.record_response(response)
        if reason := get_incomplete_reason(response):
            conversation.stop(reason)
        self.submit(output, stop=False)


def _format_flag(environment: str) -> str:
    return f"{_FAILURE_KIND}:{environment}"


def _build_error(subject: str) -> EpisodeError:
    reason = (
        f"{subject}, but a NeMo Gym session has only one turn. Play it through /run or /v1/episodes, or start the "
        "host with --first-turn-only to grade the first turn alone."
    )
    return set_cause(EpisodeError(reason, kind=_FAILURE_KIND, terminal=True), "operator")
