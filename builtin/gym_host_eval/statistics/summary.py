"""The summary of many rollouts, computed in one pass. It stores a few numbers per task, and no rollouts."""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gym_host.episodes.environment import AnyEnvironment
from gym_host.failures import read_failure
from gym_host.serialization import encode
from gym_host_eval.rollouts.attempts import is_counted_in_floor
from gym_host_eval.rollouts.keys import FailureTracker
from gym_host_eval.rollouts.migrations import count_lost_attempts
from gym_host_eval.rollouts.reader import Rollout, read_rollouts
from gym_host_eval.rollouts.sequences import count_sequences
from gym_host_eval.statistics.estimates import round_statistic
from gym_host_eval.statistics.groups import Grouping, sort_groups
from gym_host_eval.statistics.means import GradeMeans, is_number
from gym_host_eval.statistics.options import SummaryOptions
from gym_host_eval.statistics.passes import PassCriterion
from gym_host_eval.statistics.scores import Scores, TaskScore, compute_reward_statistics
from gym_host_eval.statistics.usage import add_tokens, sum_tokens

log = logging.getLogger(__name__)

_MAX_REASON_LENGTH = 500
_COUNTED_STATUSES = ("raised", "rejected")


@dataclass(slots=True)
class _Activity:
    tool_calls: Counter[str] = field(default_factory=Counter)
    tool_errors: Counter[str] = field(default_factory=Counter)
    tool_statuses: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """For each of `_COUNTED_STATUSES`, the calls of each tool."""
    tokens: Counter[str] = field(default_factory=Counter)
    role_tokens: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


@dataclass(slots=True)
class _FailureRecord:
    kind: str
    reason: str
    counted_in: list[Scores]
    activity: _Activity


@dataclass(slots=True)
class _EnvironmentTotals:
    """The totals of one environment's rollouts."""

    scores: Scores = field(default_factory=Scores)
    groups: defaultdict[str, Scores] = field(default_factory=lambda: defaultdict(Scores))
    observed_lowest: float = math.inf
    """The lowest reward of any rollout so far."""
    working_tools: set[str] = field(default_factory=set)
    """The tools that have run without an exception."""
    grades: GradeMeans = field(default_factory=GradeMeans)
    stop_reasons: Counter[str] = field(default_factory=Counter)
    token_ids: Counter[str] = field(default_factory=Counter)
    activity: _Activity = field(default_factory=_Activity)
    failures: FailureTracker[_FailureRecord] = field(default_factory=FailureTracker)


class Summary:
    """Accumulates rollouts with `add`, for `report`. A result from another program may lack any field.

    `lowest` maps an environment to its lowest reward. The default is each rollout's `run.lowest_reward`.
    """

    def __init__(
        self,
        rollouts: Iterable[Mapping[str, Any]] = (),
        lowest: Mapping[str, float] | None = None,
        options: SummaryOptions | None = None,
    ) -> None:
        self._lowest = lowest or {}
        self._options = options or SummaryOptions()
        self.grouping = Grouping(self._options.group_by) if self._options.group_by else None
        self._pass_criterion = PassCriterion(self._options)
        self._totals: defaultdict[str, _EnvironmentTotals] = defaultdict(_EnvironmentTotals)
        for rollout in rollouts:
            self.add(rollout)

    def add(self, rollout: Mapping[str, Any], task: Hashable = None) -> None:
        """Count `rollout` under `task`. By default that is its `task_id`, and it replaces its own earlier failure."""
        environment = str(rollout.get("environment", ""))
        totals, index = self._totals[environment], rollout.get("rollout_index")
        key: Hashable = (str(rollout.get("task_id")), index) if task is None and type(index) is int else object()
        task = str(rollout.get("task_id")) if task is None else task
        lowest = self._lowest.get(environment, _as_dict(rollout.get("run")).get("lowest_reward", 0))
        lowest = lowest if is_number(lowest) else 0
        parts = [totals.scores, totals.groups[self.grouping.get_group(rollout)]] if self.grouping else [totals.scores]
        for scores in parts:
            scores.declared_lowest = min(scores.declared_lowest, lowest)
        totals.working_tools.update(name for name, status in _iter_call_statuses(rollout) if status == "ran")
        failure = _summarize_failure(rollout, parts) if _has_failed(rollout) else None
        if replaced := totals.failures.add_line(key, failure):
            for scores in replaced.counted_in:
                del scores.failures[key]
        if failure is not None:
            for scores in parts:
                scores.failures[key] = (task, is_counted_in_floor(rollout))
            return
        _add_activity(totals.activity, rollout)
        if isinstance(stop_reason := rollout.get("stop_reason"), str):
            totals.stop_reasons[stop_reason] += 1
        reward = rollout["reward"]
        totals.observed_lowest = min(totals.observed_lowest, reward)
        if rollout.get("mask_sample"):
            for scores in parts:
                scores.add_masked(task)
            return
        totals.grades.add(task, rollout)
        if calls := _as_dict(rollout.get("response")).get("token_ids"):
            totals.token_ids.update(count_sequences(calls))
        passed, is_retried = self._pass_criterion.is_passed(rollout), count_lost_attempts(rollout) > 0
        for scores in parts:
            scores.add_graded(task, reward, passed=passed, is_retried=is_retried)

    @property
    def failure_examples(self) -> dict[str, str]:
        """The first reason of each kind of failure."""
        failures = [failure for totals in self._totals.values() for failure in totals.failures.unreplaced.values()]
        return {failure.kind: failure.reason for failure in reversed(failures)}

    @property
    def observed_lowest(self) -> float:
        """The lowest reward of any rollout, or infinity. A failure counts as no more than this in the floor."""
        return _get_observed_lowest(self._totals.values())

    def has_tool_run(self, environment: str, tool: str) -> bool:
        """Return whether any call of `tool` has returned without an exception."""
        return environment in self._totals and tool in self._totals[environment].working_tools

    def get_scores(self, environment: str) -> Scores:
        return self._totals[environment].scores if environment in self._totals else Scores()

    def get_group_scores(self, environment: str) -> Mapping[str, Scores]:
        return self._totals[environment].groups if environment in self._totals else {}

    def get_grade_means(self, environment: str) -> GradeMeans:
        return self._totals[environment].grades if environment in self._totals else GradeMeans()

    def check_fields(self) -> None:
        """Raises `ConfigurationError` if no rollout has a value for `group_by`, or for `pass_field`."""
        self._pass_criterion.check()
        if self.grouping:
            self.grouping.check()

    def iter_task_scores(self) -> Iterator[tuple[Hashable, TaskScore]]:
        """Yield the key and the score of each task that has a graded rollout."""
        return (entry for name in self._totals for entry in self.get_scores(name).tasks.items() if entry[1].rollouts)

    def count_graded(self, environment: str) -> int:
        return sum(score.rollouts for score in self.get_scores(environment).tasks.values())

    def report(self, metrics: Mapping[str, Mapping[str, Any]] | None = None) -> dict[str, Any]:
        """Return the statistics as JSON. `metrics` holds the result of each environment's `metrics()`, by name."""
        parts = {
            name: {
                **_compute_statistics([totals]),
                **self._report_groups([totals]),
                "means": {key: round_statistic(value) for key, value in totals.grades.compute_means().items()},
                "metrics": dict((metrics or {}).get(name, {})),
            }
            for name, totals in sorted(self._totals.items())
        }
        prefix = "{}/" if len(parts) > 1 else ""
        environment_values = {
            kind: {prefix.format(name) + key: value for name in parts for key, value in parts[name][kind].items()}
            for kind in ("means", "metrics")
        }
        all_totals = list(self._totals.values())
        options = self._options.model_dump(exclude_none=True)
        return {
            **_compute_statistics(all_totals),
            **options,
            **self._report_groups(all_totals),
            **environment_values,
            "environments": parts,
        }

    def _report_groups(self, all_totals: list[_EnvironmentTotals]) -> dict[str, Any]:
        if self.grouping is None:
            return {}
        lowest = _get_observed_lowest(all_totals)
        groups = {
            name: compute_reward_statistics(
                [totals.groups[name] for totals in all_totals if name in totals.groups], lowest
            )
            for name in sort_groups({name for totals in all_totals for name in totals.groups})
        }
        return {"groups": {name: statistics for name, statistics in groups.items() if statistics["episodes"]}}


@dataclass(frozen=True, slots=True)
class GradedRollouts:
    """A file's graded rollouts of one environment. Each iteration reads the file again, so memory is constant."""

    path: Path
    environment: str
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Rollout]:
        rollouts = read_rollouts(self.path)
        return (rollout for rollout in rollouts if rollout["environment"] == self.environment and is_graded(rollout))


def is_graded(rollout: Mapping[str, Any]) -> bool:
    """Return whether `rollout` is neither a failure nor masked."""
    return not _has_failed(rollout) and not rollout.get("mask_sample")


def iter_tool_calls(rollout: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Yield each call's tool name and `is_error`. A call to an unknown tool appears only in the transcript."""
    for call in _iter_dicts(rollout.get("tool_calls")):
        if isinstance(name := call.get("name"), str):
            yield name, bool(call.get("is_error"))
    for _ in _as_dict(rollout.get("response")).get("unknown_tool_calls") or ():
        yield "(no such tool)", True


def compute_environment_metrics(environment: AnyEnvironment, graded: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the environment's `metrics()` as JSON. If that raises, log the error and return an empty dict."""
    try:
        return dict(json.loads(encode(dict(environment.metrics(graded)))))
    except Exception:
        log.exception("metrics() of %s failed, so the summary lacks them", environment.name)
        return {}


def _summarize_failure(rollout: Mapping[str, Any], counted_in: list[Scores]) -> _FailureRecord:
    failure, activity = read_failure(_as_dict(rollout.get("failure"))), _Activity()
    _add_activity(activity, rollout)
    return _FailureRecord(
        failure.failure_kind or "other", failure.failure_reason[:_MAX_REASON_LENGTH], counted_in, activity
    )


def _has_failed(rollout: Mapping[str, Any]) -> bool:
    return bool(rollout.get("failure")) or not is_number(rollout.get("reward"))


def _as_dict(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _iter_dicts(value: Any) -> Iterator[Mapping[str, Any]]:
    return map(_as_dict, value if isinstance(value, list) else ())


def _get_observed_lowest(all_totals: Iterable[_EnvironmentTotals]) -> float:
    return min((totals.observed_lowest for totals in all_totals), default=math.inf)


def _iter_call_statuses(rollout: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for call in _iter_dicts(rollout.get("tool_calls")):
        if isinstance(name := call.get("name"), str):
            yield name, call.get("status")


def _add_activity(activity: _Activity, rollout: Mapping[str, Any]) -> None:
    for name, status in _iter_call_statuses(rollout):
        if status in _COUNTED_STATUSES:
            activity.tool_statuses[status][name] += 1
    for name, is_error in iter_tool_calls(rollout):
        activity.tool_calls[name] += 1
        activity.tool_errors[name] += is_error
    response = _as_dict(rollout.get("response"))
    add_tokens(activity.tokens, response.get("usage"))
    for role, usage in _as_dict(response.get("role_usage")).items():
        add_tokens(activity.role_tokens[role], usage)


def _merge_counters(counters: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counter in counters:
        total.update(counter)
    return Counter(dict(sorted(total.items())))


def _compute_statistics(all_totals: list[_EnvironmentTotals]) -> dict[str, Any]:
    failures = [failure for totals in all_totals for failure in totals.failures.unreplaced.values()]
    activities = [part.activity for part in all_totals] + [failure.activity for failure in failures]
    calls, errors = (
        _merge_counters(activity.tool_calls for activity in activities),
        _merge_counters(activity.tool_errors for activity in activities),
    )
    statuses = {
        key: _merge_counters(activity.tool_statuses[key] for activity in activities) for key in _COUNTED_STATUSES
    }
    roles = sorted({role for activity in activities for role in activity.role_tokens})
    token_ids = dict(_merge_counters(totals.token_ids for totals in all_totals))
    return {
        **compute_reward_statistics([totals.scores for totals in all_totals], _get_observed_lowest(all_totals)),
        "failure_kinds": dict(sorted(Counter(failure.kind for failure in failures).items())),
        "stop_reasons": dict(_merge_counters(totals.stop_reasons for totals in all_totals)),
        "tools": {
            name: {"calls": count, "errors": errors[name], **{key: counts[name] for key, counts in statuses.items()}}
            for name, count in calls.items()
        },
        "tokens": sum_tokens(activity.tokens for activity in activities),
        "role_tokens": {
            role: sum_tokens(activity.role_tokens.get(role, Counter()) for activity in activities) for role in roles
        },
        **({"token_ids": token_ids} if token_ids else {}),
    }
