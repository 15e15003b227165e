"""The OpenAPI description of `POST /v1/groups`."""

from gym_host.server.episodes_api.reference import ENVIRONMENT_NOTE
from gym_host.server.openapi import Body, Operation, ResponseSpec, describe_error
from gym_host.server.reference import Object


class Group(Body):
    id: str
    """The `group_id` of its sequences."""
    environment: str
    task_id: str
    rewards: list[float | None]
    """Each rollout's reward. Null if it failed or is masked."""
    sequences: list[Object] | None
    """The lines that `export --format tokens` writes for the rollouts. Null without `--token-ids`."""
    rollouts: list[Object]
    """Lines of a rollouts file. A failure with the `cause` `operator` recurs until the configuration is corrected."""


_TASK = {"environment": "example_counter", "task_id": "add-3"}
_EXAMPLE = {
    "id": "group_...",
    **_TASK,
    "rewards": [1.0],
    "sequences": None,
    "rollouts": [{**_TASK, "rollout_index": 0, "reward": 1.0, "stop_reason": "completed"}],
}

OPERATIONS = {
    "POST /v1/groups": Operation(
        "The host's agent",
        {
            200: ResponseSpec("Every rollout has ended, with a result or a failure.", Group, {"graded": _EXAMPLE}),
            404: describe_error("There is no such task."),
            422: describe_error("The body is invalid, or the host has no agent that can play it."),
            503: describe_error("The host is shutting down."),
        },
        example={"task_id": "add-3", "group_size": 1},
        notes={
            "environment": ENVIRONMENT_NOTE,
            "task": "A task of your own, as a line of a task file.",
            "task_id": "One of the host's tasks, or the id to give your own.",
            "group_size": "The number of rollouts.",
            "model": "A checkpoint or an adapter on the host's model server, in place of `--model`.",
            "sampling": "Sampling parameters, as for `--sampling`. They override the host's.",
            "checkpoint": "An episode's checkpoint, from which every rollout continues. It determines the task.",
        },
    )
}
