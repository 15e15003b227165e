"""One worker's counters and histograms. They are plain lists, which are cheap and need no metrics library."""

from bisect import bisect_left
from collections.abc import Iterable

from gym_host.episodes.outcomes import Outcome
from gym_host.tools.records import ToolCallRecord

Counts = dict[tuple[str, ...], list[float]]
"""Maps a metric's name and label values to its value, or to its bucket counts followed by their sum."""

CALL_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
EPISODE_BUCKETS = (0.1, 1, 5, 15, 60, 300, 900, 3600)
OTHER = "(other)"

_MAX_SERIES = {"tool_calls": 200, "episode_failures": 50}
"""The maximum number of series of each metric whose last label is chosen by tasks and plugins."""
_MAX_LABEL_LENGTH = 64


class MetricCounts:
    def __init__(self) -> None:
        self.counts: Counts = {}
        self._remaining_series = dict(_MAX_SERIES)

    def count(self, *key: str, by: float = 1) -> None:
        self._get_series(key, 1)[0] += by

    def set(self, name: str, value: float) -> None:
        self.counts[name,] = [value]

    def record_call(self, environment: str, record: ToolCallRecord) -> None:
        status = "ran"
        if record.is_error:
            status = "error_result" if record.status == "ran" else record.status
        key = ("tool_calls", environment, status, record.name)
        series = self.counts.get(key) or self._get_series(key, len(CALL_BUCKETS) + 2)
        seconds = record.duration_ms / 1000
        series[bisect_left(CALL_BUCKETS, seconds)] += 1
        series[-1] += seconds

    def record_episode(self, environment: str, outcome: Outcome, seconds: float) -> None:
        if outcome.result is None:
            self.record_failure(environment, (outcome.failure or {}).get("failure_kind") or "unknown")
        elif outcome.result.get("mask_sample"):
            self.count("episodes", environment, "masked")
        else:
            self.count("episodes", environment, "graded")
            self.count("reward", environment, by=outcome.result["reward"])
        series = self._get_series(("episode_seconds", environment), len(EPISODE_BUCKETS) + 2)
        series[bisect_left(EPISODE_BUCKETS, seconds)] += 1
        series[-1] += seconds

    def record_failure(self, environment: str, kind: str, number: float = 1) -> None:
        self.count("episodes", environment, "failed", by=number)
        self.count(
            "episode_failures", environment, kind[:_MAX_LABEL_LENGTH].encode(errors="replace").decode(), by=number
        )

    def add(self, others: Iterable[Counts]) -> None:
        """Add other workers' counts, subject to the same series limits."""
        for counts in others:
            for key, values in counts.items():
                series = self._get_series(key, len(values))
                for index, value in enumerate(values):
                    series[index] += value

    def add_exited_worker(self, counts: Counts) -> None:
        """Add the final counts of a worker that has exited. Its open episodes count as `worker_lost`."""
        self.add([{key: values for key, values in counts.items() if key[0] not in ("episodes_open", "threads_stuck")}])
        for key, values in counts.items():
            if key[0] == "episodes_open" and values[0]:
                self.record_failure(key[1], "worker_lost", values[0])

    def _get_series(self, key: tuple[str, ...], length: int) -> list[float]:
        if series := self.counts.get(key):
            return series
        if key[0] in self._remaining_series and key[-1] != OTHER:
            if not self._remaining_series[key[0]]:
                return self._get_series((*key[:-1], OTHER), length)
            self._remaining_series[key[0]] -= 1
        series = self.counts[key] = [0] * length
        return series
