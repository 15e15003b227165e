from helpers.environments import define_tool_environment
from helpers.session_helpers import serve_host


async def post_aggregate(http, rows):
    response = await http.post("/aggregate_metrics", json={"verify_responses": rows})
    assert response.status_code == 200, response.text
    return response.json()


async def test_failed_and_masked_results_are_counted_but_excluded_from_means():
    def metrics(self, rollouts):
        return {"levels": [rollout["task"]["level"] for rollout in rollouts]}

    rows = [
        {"_ng_task_index": 1, "task_id": "same", "reward": 1, "level": "b"},
        {"_ng_task_index": 0, "task_id": "same", "reward": 1, "level": "a"},
        {"_ng_task_index": 0, "task_id": "same", "reward": 0, "level": "a"},
        {"_ng_task_index": 1, "reward": 0, "mask_sample": True},
        {"_ng_task_index": 2, "_ng_failure_class": "environment_server_failed"},
    ]
    async with serve_host(define_tool_environment(object, metrics=metrics)) as http:
        response = await post_aggregate(http, rows)
    groups = [(group["_ng_task_index"], group["mean/reward"]) for group in response["group_level_metrics"]]
    assert groups == [(0, 0.5), (1, 1)]
    environment_metrics = {"levels": ["b", "a", "a"]}
    rates = {"pass@1": 0.75}  # one task has only one graded rollout
    assert response["key_metrics"] == {"mean/reward": 0.75, **rates, "masked": 1, "failures": 1, **environment_metrics}
    assert (
        response["agent_metrics"].items() >= {**response["key_metrics"], "episodes": 5, "graded": 3, "tasks": 2}.items()
    )
    assert response["environment_metrics"] == environment_metrics


async def test_aggregate_accepts_typed_malformed_and_empty_rows():
    typed = {"task_id": {"taskset": "example_counter", "task_id": "t"}, "result": {"reward": 1}}
    malformed = {"task_id": [], "_ng_task_index": {}, "reward": "1", "environment": 3, "response": 4}
    async with serve_host("example_counter", "example_weather") as http:
        response = await post_aggregate(http, [typed, malformed])
        assert response["group_level_metrics"] == [{"task_id": "t", "mean/reward": 1, "rollouts": 1, "passes": 1}]
        assert response["agent_metrics"]["failures"] == 1
        assert (await post_aggregate(http, []))["key_metrics"] == {}
        assert (await http.post("/aggregate_metrics", json={"verify_responses": [1]})).status_code == 422
