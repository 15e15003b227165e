"""`GET /metrics`: the counts of all workers, in Prometheus's text format."""

__lazy_modules__ = ["prometheus_client", "prometheus_client.registry"]

import asyncio
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fastapi import Response
from prometheus_client import CollectorRegistry, Metric, core, generate_latest
from prometheus_client.registry import Collector

from gym_host.episodes.metrics import CALL_BUCKETS, EPISODE_BUCKETS, Counts, MetricCounts
from gym_host.server.app import Routes

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _SimpleMetric(NamedTuple):
    kind: str
    labels: tuple[str, ...]
    description: str


_SIMPLE_METRICS = {
    "episodes_open": _SimpleMetric("gauge", ("environment",), "Episodes that are open now."),
    "episodes": _SimpleMetric("counter", ("environment", "outcome"), "Episodes that ended: graded, masked or failed."),
    "episode_failures": _SimpleMetric("counter", ("environment", "kind"), "Failed episodes, by failure_kind."),
    "episodes_refused": _SimpleMetric("counter", (), "Episodes refused because the host was full or shutting down."),
    "cleanup_failures": _SimpleMetric("counter", ("environment",), "Cleanups that failed when their episode ended."),
    "tool_refusals": _SimpleMetric("counter", ("code",), "Tool calls that were refused unrecorded, by HTTP status."),
    "forwarded": _SimpleMetric("counter", ("result",), "Requests forwarded: answered, owner_gone or no_answer."),
    "threads_stuck": _SimpleMetric("gauge", (), "Threads that still run, although their call was given up."),
    "workers": _SimpleMetric("gauge", (), "Workers that are serving."),
    "worker_deaths": _SimpleMetric("counter", (), "Workers that ended and were replaced."),
}


def add_routes(routes: Routes) -> None:
    router = routes.router

    @routes.app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics, summed over this host's workers."""
        totals = MetricCounts()
        if router.address.collect_totals is None:
            totals.add([router.metrics.counts, {("workers",): [1]}])
        else:
            totals.add([await router.address.collect_totals()])
        return Response(await asyncio.to_thread(_render_metrics, totals.counts), media_type=_CONTENT_TYPE)


def _render_metrics(counts: Counts) -> bytes:
    class Totals(Collector):
        def collect(self) -> Iterator[Metric]:
            return _iter_families(counts)

    registry = CollectorRegistry()
    registry.register(Totals())
    return generate_latest(registry)


def _iter_families(counts: Counts) -> Iterator[Metric]:
    def get_series(name: str) -> list[tuple[tuple[str, ...], list[float]]]:
        return sorted((key[1:], values) for key, values in counts.items() if key[0] == name)

    for name, (kind, labels, description) in _SIMPLE_METRICS.items():
        family_type = core.GaugeMetricFamily if kind == "gauge" else core.CounterMetricFamily
        family = family_type(f"gym_host_{name}", description, labels=labels)
        for label_values, values in get_series(name) or ([] if labels else [((), [0.0])]):
            family.add_metric(label_values, values[0])
        yield family

    rewards = core.SummaryMetricFamily("gym_host_reward", "Rewards of graded episodes.", labels=["environment"])
    for environment, (total,) in get_series("reward"):
        rewards.add_metric(environment, int(counts["episodes", *environment, "graded"][0]), total)
    yield rewards

    calls = core.CounterMetricFamily(
        "gym_host_tool_calls", "Recorded tool calls.", labels=["environment", "status", "tool"]
    )
    by_tool = MetricCounts()
    for (environment_name, status, tool), values in get_series("tool_calls"):
        calls.add_metric([environment_name, status, tool], sum(values[:-1]))
        by_tool.add([{("latency", environment_name, tool): values}])
    yield calls

    latencies = [(key[1:], values) for key, values in by_tool.counts.items()]
    for name, description, labels, bounds, rows in (
        ("tool_call_seconds", "How long tools ran.", ("environment", "tool"), CALL_BUCKETS, latencies),
        (
            "episode_seconds",
            "How long episodes lasted.",
            ("environment",),
            EPISODE_BUCKETS,
            get_series("episode_seconds"),
        ),
    ):
        histogram = core.HistogramMetricFamily(f"gym_host_{name}", description, labels=labels)
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        for label_values, values in rows:
            buckets = list(zip(edges, itertools.accumulate(values[:-1]), strict=True))
            histogram.add_metric(label_values, buckets, values[-1])
        yield histogram
