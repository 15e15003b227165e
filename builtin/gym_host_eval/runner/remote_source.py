"""Runs an evaluation's episodes on a remote host, with that host's agent, through `/run`."""

import logging
from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from gym_host.datasets.cells import Cells
from gym_host.datasets.columns import apply_column_map
from gym_host.datasets.selection import TaskSelector
from gym_host.datasets.task_files import LocatedRows, iter_tasks_with_ids, read_source_rows
from gym_host.episodes.outcomes import Outcome, build_failure_outcome
from gym_host.episodes.pool import get_grading_timeout
from gym_host.episodes.sampling import SamplingOptions
from gym_host.episodes.tasks import EpisodeId, Task, to_task_row
from gym_host.errors import ConfigurationError, EpisodeError, HostError, suggest
from gym_host.failures import read_failure
from gym_host.http_client.pool import UnreachableError
from gym_host.http_client.retries import is_retryable
from gym_host.plugins.discovery import normalize_name
from gym_host.plugins.loading import Plugin
from gym_host.plugins.manager import PluginManager
from gym_host.runtime.client import Client
from gym_host.runtime.connection import TASK_PAGE_SIZE
from gym_host.runtime.runtime import Setup
from gym_host.serialization import encode
from gym_host_checkpoints.rollout_journal import JournalTarget
from gym_host_eval.redaction.secrets import Secrets, is_redacted_form
from gym_host_eval.rollouts.provenance import describe_agent_setup, describe_task_options, get_recorded_sampling
from gym_host_eval.runner.finished_hook import call_finished_hook, load_tracker
from gym_host_eval.runner.sources import EnvironmentInfo

log = logging.getLogger(__name__)

_LISTING_TIMEOUT = 60
_FAILURE_KINDS_BY_STATUS = {401: "host_auth", 403: "host_auth", 413: "invalid_task", 422: "invalid_task"}


class RemoteSource(Client):
    """`setup.plugins` selects among the host's environments, and `setup.tasks` replaces the host's tasks."""

    def __init__(self, url: str, setup: Setup) -> None:
        if setup.roles:
            raise ConfigurationError("with --url the host's own roles count; give --role to the host.")
        if setup.settings:
            raise ConfigurationError("with --url the host's own settings count; give --set to the host.")
        if setup.toolset or setup.plugin_options.model_fields_set:
            raise ConfigurationError("with --url the host's own toolsets count; give their flags to the host.")
        # /run has no idempotency key, so the runner makes each new attempt, under a new number.
        super().__init__(url, retries=0, timeout=_LISTING_TIMEOUT)
        self.info: dict[str, EnvironmentInfo] = {}
        self._secrets = Secrets()
        self._setup = setup
        self._rows: dict[str, dict[str, dict[str, Any]]] = {}
        self._with_local_tasks: set[str] = set()
        self._table_environments: set[str] = set()
        self._with_metrics: set[str] = set()
        self._trackers: list[Plugin] = []

    async def connect(self) -> None:
        """Fetch the host's environments. Raises `ConfigurationError` if it cannot run this evaluation."""
        try:
            await self._load_environments()
        except ConnectionError as error:
            raise ConfigurationError(f"{error}; start the host, or check --url.") from None
        except HostError as error:
            advice = "set GYM_HOST_API_KEY to its key" if error.status == 401 else "check that --url names a gym-host"
            raise ConfigurationError(f"{self.url} answered {error.status} ({error}); {advice}.") from None
        except KeyError, TypeError:
            raise ConfigurationError(
                f"{self.url} does not answer as a gym-host does; check --url, or upgrade that host."
            ) from None
        limits = self._setup.limits
        self._timeout = (
            limits.queue_timeout + limits.episode_timeout + get_grading_timeout(limits) + limits.cleanup_timeout
        )

    def get_row(self, environment: str, task_id: str) -> dict[str, Any]:
        return dict(self._secrets.redact(self._rows[environment][task_id]))

    async def is_same_task(self, environment: str, task_id: str, row: dict[str, Any]) -> bool:
        return is_redacted_form(row, self._rows[environment][task_id])

    async def notify_finished(self, summary: dict[str, Any]) -> None:
        """Call only local plugins, since the host has no access to the rollouts file."""
        timeout = self._setup.limits.cleanup_timeout
        await call_finished_hook(PluginManager(self._trackers), self._secrets.redact(summary), timeout)

    async def play(
        self, environment: str, task_id: str, index: int, episode_id: EpisodeId, journal: JournalTarget | None = None
    ) -> Outcome:
        return self._secrets.redact_outcome(await self._post_run(environment, task_id, index, episode_id))

    async def _post_run(self, environment: str, task_id: str, index: int, episode_id: EpisodeId) -> Outcome:
        row = self._rows[environment][task_id] if environment in self._with_local_tasks else None
        task = {"task_id": {"taskset": environment, "task_id": task_id}, "task_input": row}
        body = {"episode_id": episode_id, "task": task, "environment": environment, "_ng_rollout_index": index}
        body |= {"table_row": environment in self._table_environments, "failure_details": True, "redact_secrets": True}
        try:
            response = await self._request("POST", "/run", encode(body))
        except ConnectionError as error:
            # A connection that broke may have had its worker killed by the episode.
            partial: dict[str, Any] | None = None if isinstance(error, UnreachableError) and error.unsent else {}
            return build_failure_outcome(EpisodeError(str(error), kind="host_unreachable"), "admission", partial)
        except HostError as error:
            retryable = is_retryable(error.status)
            kind = "host_unreachable" if retryable else _FAILURE_KINDS_BY_STATUS.get(error.status, "host_error")
            reason = f"{self.url}/run answered {error.status}: {error}"
            partial = {} if error.status in (500, 502, 504) else None
            return build_failure_outcome(EpisodeError(reason, kind=kind, terminal=not retryable), "admission", partial)
        if (failure := response.get("failure")) is None:
            return Outcome(response.get("result"))
        partial = failure.pop("partial", None if failure.get("stage") in ("admission", "seed") else {})
        return Outcome.from_failure(read_failure(failure), partial)

    async def compute_metrics(self, environment: str, graded: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        if environment not in self._with_metrics:
            return {}
        sizes = accumulate(len(encode(rollout)) + 1 for rollout in graded)
        if any(size > self._setup.limits.max_body_bytes for size in sizes):
            log.warning("The file is too large to send for the metrics of %s; leave out --url for them.", environment)
            return {}
        rollouts = b",".join(map(encode, graded))
        try:
            body = b'{"environment":%b,"rollouts":[%b]}' % (encode(environment), rollouts)
            return dict((await self._request("POST", "/v1/environments/metrics", body))["metrics"])
        except (ConnectionError, HostError) as error:
            log.warning("The summary lacks the metrics of %s: %s", environment, error)
            return {}

    async def _load_environments(self) -> None:
        served = (await self._request("GET", "/v1/environments?task_digests=true"))["environments"]
        requested = self._resolve_plugins(served) or served
        chosen = {entry["name"]: entry for entry in requested}
        selector = TaskSelector(self._setup.choice, chosen)
        for name, source in self._setup.tasks.items():
            matches = _find_environments(name, requested) if name else requested
            if len(matches) != 1:
                raise ConfigurationError(f"write --tasks NAME=FILE, where NAME is one of {', '.join(chosen)}.")
            rows = apply_column_map(read_source_rows(source, Task, self._setup.file_options), self._setup.columns)
            rows = self._detect_table(matches[0]["name"], rows)
            tasks = selector.select_tasks(matches[0]["name"], iter_tasks_with_ids(rows, Task), to_task_row)
            self._rows[matches[0]["name"]] = {task_id: to_task_row(task) for task_id, task in tasks.items()}
        if self._setup.agent.model and self._setup.agent.model_url:
            log.warning("With --url the host calls the model at its own --model-url, not at this one.")
        self._with_local_tasks = set(self._rows)
        self._with_metrics = {name for name, entry in chosen.items() if entry["has_metrics"]}
        for name, entry in chosen.items():
            self._check_agent(entry["setup"])
            if name not in self._with_local_tasks:
                self._rows[name] = selector.select_tasks(name, await self._fetch_tasks(name), dict)
            setup = entry["setup"] | (describe_task_options(self._setup) if name in self._with_local_tasks else {})
            self.info[name] = EnvironmentInfo(setup, self._rows[name], entry["lowest_reward"], entry["task_digests"])
        selector.check()

    def _resolve_plugins(self, served: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the environments that `setup.plugins` names. Any other plugin must be a local tracker."""
        environments = []
        for source in self._setup.plugins:
            try:
                environments += _find_environments(Path(str(source)).stem, served)
            except ConfigurationError as error:
                try:
                    tracker = load_tracker(source)
                except ConfigurationError as load_error:
                    raise ConfigurationError(f"{error} Loading it locally failed too: {load_error}") from None
                if tracker is None:
                    raise
                self._trackers.append(tracker)
        return environments

    def _detect_table(self, environment: str, rows: LocatedRows) -> LocatedRows:
        """Yield `rows`. Only the host has the task class that converts the cells of a table."""
        for location, row in rows:
            if isinstance(row, Cells):
                self._table_environments.add(environment)
            yield location, row

    async def _fetch_tasks(self, environment: str) -> list[tuple[str, dict[str, Any]]]:
        choice = self._setup.choice
        max_count = None if choice.task_id or choice.where else choice.limit
        rows: list[tuple[str, dict[str, Any]]] = []
        offset = 0
        while offset is not None and (max_count is None or len(rows) < max_count):
            page = await self._get_task_page(environment, offset, min(max_count or TASK_PAGE_SIZE, TASK_PAGE_SIZE))
            rows += [(entry["task"]["task_id"], entry["task"]) for entry in page["tasks"]]
            offset = page["next_offset"]
        return rows

    def _check_agent(self, host_setup: Mapping[str, Any]) -> None:
        """Reject agent options and tool limits that differ from the host's, since the host would ignore them."""
        options, limits = self._setup.agent, self._setup.limits
        explicit_options = options.model_fields_set | limits.model_fields_set
        if "model_url" in explicit_options:
            explicit_options = explicit_options | {"model"}
        requested_sampling, host_sampling = (
            get_recorded_sampling(describe_agent_setup(options)),
            get_recorded_sampling(host_setup),
        )
        mismatches = [
            name
            for name, value in requested_sampling.parameters.items()
            if (name, value) not in host_sampling.parameters.items()
        ]
        if requested_sampling.system_prompt not in (None, host_sampling.system_prompt):
            mismatches.append("system prompt")
        if mismatches:
            raise ConfigurationError(
                f"with --url the host's own sampling counts, and its {mismatches[0]} differs; "
                "give that flag to the host."
            )
        explicit_options = explicit_options - SamplingOptions.model_fields.keys()
        for key, value in {
            **describe_agent_setup(options),
            **limits.model_dump(include=host_setup.keys() & explicit_options),
        }.items():
            if key in explicit_options and (host_setup.get(key) or None) != (value or None):
                flag = "--" + key.replace("_", "-")
                raise ConfigurationError(
                    f"with --url the host's own options count, and its {flag} is {host_setup.get(key) or 'not set'}; "
                    f"give {flag} to the host."
                )


def _find_environments(name: str, served: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for field in ("plugin", "name"):
        if found := [entry for entry in served if normalize_name(entry[field]) == normalize_name(name)]:
            return found
    raise ConfigurationError(f"the host does not serve {name!r}; {suggest(name, (entry['name'] for entry in served))}")
