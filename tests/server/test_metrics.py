"""`/metrics`, as Prometheus's own parser reads it."""

from prometheus_client.parser import text_string_to_metric_families

from gym_host import ToolResult, episode_tool
from gym_host.episodes.metrics import OTHER, MetricCounts
from helpers.environments import define_tool_environment
from helpers.servers import http_host, open_episode, submit_turn


class Tools:
    reward = 0.25

    @episode_tool
    async def work(self) -> str:
        """Succeed."""
        return "done"

    @episode_tool
    async def decline(self) -> ToolResult:
        """Return an error."""
        return ToolResult("no", is_error=True)

    @episode_tool
    async def crash(self) -> str:
        """Raise."""
        raise RuntimeError


async def scrape_metrics(http):
    """Values by a sample's name and its label values, in the order of the labels' names."""
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    return {
        (sample.name.removeprefix("gym_host_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


async def test_episodes_rewards_calls_errors_and_latency_are_counted():
    async with http_host(define_tool_environment(Tools), max_episodes=2, max_queued=0) as http:
        for _ in range(2):
            state, headers = await open_episode(http)
            for name, body in (("work", ""), ("work", "[1]"), ("decline", ""), ("crash", ""), ("made-up", "")):
                await http.post(f"/{name}", headers=headers, content=body)
            await submit_turn(http, state)
        await http.post("/work", headers=headers)
        (state, _), _ = await open_episode(http), await open_episode(http)
        await http.post("/v1/episodes")
        await http.delete(f"/v1/episodes/{state['id']}")
        samples = await scrape_metrics(http)
    expected = {
        ("episodes_open", "test"): 1,
        ("episodes_total", "test", "graded"): 2,
        ("episodes_total", "test", "failed"): 1,
        ("episode_failures_total", "test", "cancelled"): 1,
        ("episodes_refused_total",): 1,
        ("episode_seconds_count", "test"): 3,
        ("reward_count", "test"): 2,
        ("reward_sum", "test"): 0.5,
        ("tool_calls_total", "test", "ran", "work"): 2,
        ("tool_calls_total", "test", "rejected", "work"): 2,
        ("tool_calls_total", "test", "error_result", "decline"): 2,
        ("tool_calls_total", "test", "raised", "crash"): 2,
        ("tool_call_seconds_bucket", "test", "60.0", "work"): 4,
        ("tool_refusals_total", "404"): 2,
        ("tool_refusals_total", "410"): 1,
        ("workers",): 1,
    }
    assert {key: samples.get(key) for key in expected} == expected
    assert not any("made-up" in key for key in samples)


async def test_tools_that_tasks_name_cannot_grow_the_labels_without_bound():
    names = [f"tool_{index}" for index in range(250)]
    task = {"prompt": "Go.", "tools": [{"type": "function", "name": name} for name in names]}
    async with http_host("probe") as http:
        state, _ = await open_episode(http, task=task)
        calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in names]
        await submit_turn(http, state, calls)
        call_counts = {
            key[-1]: value for key, value in (await scrape_metrics(http)).items() if key[0] == "tool_calls_total"
        }
    assert (len(call_counts), call_counts[OTHER], sum(call_counts.values())) == (201, 50, 250)


def test_summed_counts_keep_label_limit_and_total():
    workers, total = [MetricCounts(), MetricCounts()], MetricCounts()
    for index in range(100):
        workers[index % 2].record_failure("test", f"kind \ud83d {index}")
    total.add(worker.counts for worker in workers)
    kinds = [values[0] for key, values in total.counts.items() if key[0] == "episode_failures"]
    assert (len(kinds), sum(kinds)) == (51, 100)
