"""The open episodes of one worker: admission, tokens and timeouts."""

import logging
import os
from collections.abc import Awaitable, Callable
from time import monotonic

from gym_host.concurrency.scheduler import Scheduler
from gym_host.concurrency.timeouts import Deadlines
from gym_host.episodes.admission import Admission
from gym_host.episodes.conversation import Player
from gym_host.episodes.credentials import TOKEN_PREFIX, Credentials
from gym_host.episodes.environment import AnyEnvironment
from gym_host.episodes.lifecycle import CallSerializer, EndCallback, Extensions, Journal, RunningEpisode
from gym_host.episodes.metrics import MetricCounts
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.sampling import Sampling
from gym_host.episodes.tasks import EpisodeId, Task
from gym_host.errors import EpisodeError, HostError
from gym_host.limits import Limits
from gym_host.models.roles import Roles
from gym_host.tools.records import ToolResponse, build_error_response, serialize_record
from gym_host.tools.runner import EPISODE_GONE, ToolRunner
from gym_host.tools.served import DirectHTTPToolAccess, ToolAccess

log = logging.getLogger(__name__)

NO_TOKEN = build_error_response(401, "A tool call needs 'Authorization: Bearer <episode token>', signed by this host.")
_MAX_GRADING_SECONDS = 600
_TIMEOUT_KINDS = ("idle_timeout", "episode_timeout")
_WRONG_NONCE = build_error_response(403, "This token is not the one that was issued for its episode.")


def get_shutdown_timeout(limits: Limits) -> float:
    """Return the seconds that an aborted episode may take: for `run()`, the last call, the cleanups and the hook."""
    return 4 * limits.cleanup_timeout


def get_grading_timeout(limits: Limits) -> float:
    """Return the seconds that `run()` has for grading after the agent has used up `episode_timeout`."""
    return max(limits.cleanup_timeout, min(limits.episode_timeout, _MAX_GRADING_SECONDS))


def _get_delay(episode: RunningEpisode, seconds: float) -> float:
    return episode.context.delay(seconds)


def _build_direct_access(base_url: str, headers: dict[str, str]) -> ToolAccess:
    return DirectHTTPToolAccess(name="episode_tools", base_url=base_url, headers=headers)


class EpisodePool:
    """Starts episodes, finds them by token, and ends those that exceed a timeout."""

    def __init__(
        self, limits: Limits, extensions: Extensions, roles: Roles, sampling: Sampling, secret: str | bytes | None
    ) -> None:
        self.limits = limits
        self.extensions = extensions
        self.roles = roles
        self.sampling = sampling
        self.secret = secret or os.urandom(32)
        self.tokens = Credentials(self.secret, TOKEN_PREFIX)
        self.owner = os.urandom(6).hex()
        """The id of this worker in every credential that it signs."""
        self.base_url: str | None = None
        """The base URL of tool accesses. `None` while the worker has no socket."""
        self.tool_protocols: list[Callable[[str, dict[str, str]], ToolAccess]] = [_build_direct_access]
        """Factories that build a tool access from the base URL and the authorization headers."""
        self.admission = Admission(limits)
        self.metrics = MetricCounts()
        self.episodes: dict[str, RunningEpisode] = {}
        self.runners: dict[bytes, ToolRunner] = {}
        """Keyed by active token, so that a tool call needs no signature check."""
        self.restore_by_token: Callable[[bytes], Awaitable[ToolResponse | None]] | None = None
        """Adds a stored episode's token to `runners`, if there is one. Returns the error response if that fails."""
        self.scheduler = Scheduler(limits, lambda stuck: self.metrics.set("threads_stuck", stuck))
        self.call_deadlines = Deadlines(limits.tool_timeout, ToolRunner.interrupt, ToolRunner.delay)
        self.idle_deadlines = Deadlines(limits.idle_timeout, self._handle_idle_timeout, _get_delay)
        self.cancel_deadlines = Deadlines(limits.cleanup_timeout, RunningEpisode.cancel_run)
        self._episode_clock = Deadlines(limits.episode_timeout, self._handle_episode_timeout, _get_delay)
        self._grading_clock = Deadlines(get_grading_timeout(limits), self._abort_on_timeout, _get_delay)
        self._start_times: dict[RunningEpisode, float] = {}

    async def start(
        self,
        environment: AnyEnvironment,
        task: Task,
        player: Callable[[RunningEpisode], Player],
        *,
        episode_id: EpisodeId | None = None,
        taskset: str | None = None,
        base_url: str | None = None,
        rollout_index: int | None = 0,
        sampling: Sampling | None = None,
        is_preview: bool = False,
        serialize_call: CallSerializer = serialize_record,
        on_end: EndCallback | None = None,
        journal: Journal | None = None,
    ) -> RunningEpisode:
        """Start an episode once it is admitted, or raise a `HostError` with status 503.

        With `rollout_index=None` the episode is left out of the metrics and of `gym_episode_finished`. `sampling`
        replaces the operator's sampling options. `is_preview` tells the environment that only the opening input and
        the tools are needed. `serialize_call` builds each entry of `tool_calls`. `on_end` is called after the
        cleanups, and never before this method has returned.
        """
        try:
            await self.admission.acquire_slot()
        except HostError:
            self.metrics.count("episodes_refused")
            raise
        episode = RunningEpisode(
            self,
            environment,
            task,
            player,
            episode_id=episode_id,
            taskset=taskset,
            base_url=base_url,
            rollout_index=rollout_index,
            sampling=self.sampling if sampling is None else sampling,
            is_preview=is_preview,
            serialize_call=serialize_call,
            on_end=on_end,
            journal=journal,
        )
        self.episodes[episode.id] = episode
        self._episode_clock.start(episode)
        if rollout_index is not None:
            self._start_times[episode] = monotonic()
            self.metrics.count("episodes_open", environment.name)
        return episode

    def issue_token(self, episode: str, runner: ToolRunner) -> str:
        token = self.tokens.issue(episode, self.owner)
        self.runners[token.encode()] = runner
        return token

    def get_tool_accesses(self, episode: RunningEpisode) -> list[ToolAccess]:
        """Return one access per tool protocol, or none while the worker has no socket."""
        if not (base_url := episode.base_url or self.base_url) or not (token := episode.token):
            return []
        return [access(base_url, {"Authorization": f"Bearer {token}"}) for access in self.tool_protocols]

    def get_token_error(self, token: bytes) -> ToolResponse:
        """Return the error response for a token that is not in `runners`."""
        claim = self.tokens.read(token.decode("latin-1"))
        if claim is None:
            return NO_TOKEN
        episode = self.episodes.get(claim.episode)
        issued_token = episode.token if episode else None
        return _WRONG_NONCE if issued_token and issued_token.encode() in self.runners else EPISODE_GONE

    def revoke_access(self, episode: RunningEpisode, token: str | None) -> None:
        """Revoke the token and stop the timeouts after `run()` has ended. The episode keeps its slot."""
        if token is not None:
            self.runners.pop(token.encode(), None)
        for clock in (self.idle_deadlines, self.cancel_deadlines, self._episode_clock, self._grading_clock):
            clock.stop(episode)

    def release(self, episode: RunningEpisode) -> None:
        """Release the episode's slot after its cleanups have run."""
        del self.episodes[episode.id]
        self.admission.release_slot()
        if episode.rollout_index is not None and episode.outcome is not None:
            self._record_outcome(episode, episode.outcome)

    async def close(self) -> None:
        """End every open episode, and wait for its cleanups."""
        self.admission.accepting = False
        for episode in list(self.episodes.values()):
            episode.abort(EpisodeError("the host shut down before the episode ended", kind="shutdown"))
        while self.episodes:
            await next(iter(self.episodes.values())).wait()
        for clock in (
            self.call_deadlines,
            self.idle_deadlines,
            self.cancel_deadlines,
            self._episode_clock,
            self._grading_clock,
        ):
            clock.close()

    def _record_outcome(self, episode: RunningEpisode, outcome: Outcome) -> None:
        environment = episode.environment.name
        self.metrics.count("episodes_open", environment, by=-1)
        self.metrics.record_episode(environment, outcome, monotonic() - self._start_times.pop(episode))
        if episode.cleanup_errors:
            self.metrics.count("cleanup_failures", environment, by=len(episode.cleanup_errors))
        if outcome.result is not None:
            log.info("%s finished with reward %s", episode.label, outcome.result["reward"])
        elif failure := outcome.failure:
            level = logging.WARNING if failure.get("failure_kind") in _TIMEOUT_KINDS else logging.INFO
            log.log(level, "%s ended without a grade: %r", episode.label, failure["failure_reason"])

    def _handle_episode_timeout(self, episode: RunningEpisode) -> None:
        if episode.stop_agent_on_timeout():
            self._grading_clock.start(episode)
        else:
            self._abort_on_timeout(episode)

    def _abort_on_timeout(self, episode: RunningEpisode) -> None:
        limit = self.limits.episode_timeout
        episode.abort(EpisodeError(f"the episode passed its time limit of {limit:g} s", kind="episode_timeout"))

    def _handle_idle_timeout(self, episode: RunningEpisode) -> None:
        if episode.runner is not None and episode.runner.busy:
            self.idle_deadlines.start(episode)
            return
        limit = self.limits.idle_timeout
        episode.abort(EpisodeError(f"no request within idle_timeout ({limit:g} s)", kind="idle_timeout"))
